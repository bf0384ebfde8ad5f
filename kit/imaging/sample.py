"""A real chest film that is installed with the kit."""

from importlib.metadata import distribution
from pathlib import Path


def sample_film() -> Path:
    """A PA film with several masses, from the pydicom-data package."""
    return Path(str(distribution("pydicom-data").locate_file("data_store/data/RG1_J2KI.dcm")))
