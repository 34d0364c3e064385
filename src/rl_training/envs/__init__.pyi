from .fmu import FmuEnv as FmuEnv
from .tensor import TensorEnv as TensorEnv
from .wrappers import register_wrapper as register_wrapper
