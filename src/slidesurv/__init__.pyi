from .errors import InputError as InputError
from .settings import Settings as Settings
