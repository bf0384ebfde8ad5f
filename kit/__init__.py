"""CXR Kit: train, evaluate and serve chest X-ray models."""

__version__ = "0.1.0"

NOT_A_DEVICE = "Research software, not a medical device."
