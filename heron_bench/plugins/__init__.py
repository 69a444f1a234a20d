"""Finding, identifying and importing the code of users' detectors and triggers."""
