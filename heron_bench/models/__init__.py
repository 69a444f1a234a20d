"""Loading, saving and running sequence classifiers."""
