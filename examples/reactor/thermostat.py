"""The rule that runs the reactor today."""

from typing import Any


def thermostat(obs: Any) -> dict[str, Any]:
    return {"heating": [8000.0 * (obs[0] < 344)], "cooler": int(obs[0] > 348)}
