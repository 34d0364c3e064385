"""Which parts of a learner are the user's. Less can be taken for granted of those."""

from rl_training.algorithms.attributes.inventory import is_built_in
from rl_training.algorithms.learner import Learner
from rl_training.compiler.trace.sources import is_users
from rl_training.networks.encoders import Encoder


def _has_users_encoder(learner: Learner) -> bool:
    modules = (module for part in learner.trainables.values() for module in part.online.modules())
    return not all(module.built_in for module in modules if isinstance(module, Encoder))


def has_users_loss(learner: Learner) -> bool:
    """A decorator's result may have the `__module__` of one party and the globals of the other."""
    loss = learner.loss_fn
    defined_in = getattr(loss, "__globals__", {}).get("__name__", "")
    return is_users(defined_in) or is_users(getattr(loss, "__module__", None) or "")


def acts_with_users_code(learner: Learner) -> bool:
    """If so, `outputs` may draw random numbers, and one row may depend on another."""
    return not is_built_in(learner) or _has_users_encoder(learner)


def updates_with_users_code(learner: Learner) -> bool:
    """A subclass that defines no method has none."""
    classes = (kind for kind in type(learner).__mro__ if is_users(kind.__module__))
    members = (member for kind in classes for member in vars(kind).values())
    has_method = any(hasattr(member, "__get__") for member in members)
    return has_method or has_users_loss(learner) or _has_users_encoder(learner)
