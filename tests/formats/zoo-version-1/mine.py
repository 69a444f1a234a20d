def own(suspect):
    return suspect.model.classifier.bias[0].item()


def borrowing(suspect):
    return own(suspect) - suspect.references[0].classifier.bias[0].item()


class Fitting:
    def features(self, suspect):
        return [borrowing(suspect)]

    def fit(self, features, labels):
        return lambda rows: rows[:, 0] - features.mean()


class Learning:
    def learn(self, suspects, labels):
        return {"labels": labels}

    def scan(self, suspect, learned):
        return own(suspect)
