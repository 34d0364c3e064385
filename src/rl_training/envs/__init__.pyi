from .fmu import FmuEnv as FmuEnv
from .wrappers import register_wrapper as register_wrapper
