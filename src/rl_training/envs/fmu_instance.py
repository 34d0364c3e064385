"""A co-simulation FMU of FMI 2 or 3, through FMPy. It hides where the two versions differ."""

import collections
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import fmpy
from fmpy.simulation import instantiate_fmu

from rl_training.errors import InputError, describe, suggest

REALS = ("Real", "Float64", "Float32")
_NOT_NUMBERS = ("String", "Binary", "Clock")


class FmuInstance:
    """Each has its own copy of the FMU's library, so that instances share no global state."""

    def __init__(self, path: Path) -> None:
        self.path, self._fmu = path, None
        try:
            self.description = description = fmpy.read_model_description(path, validate=False)
        except Exception as error:
            raise InputError(f"{path} cannot be read as an FMU. {describe(error)}") from error
        self._is_fmi2 = description.fmiVersion.startswith("2")
        if description.coSimulation is None or description.fmiVersion.startswith("1"):
            raise InputError(
                f"{path} is not a co-simulation FMU of FMI 2 or 3. Export it again as one."
            )
        self._variables = {variable.name: variable for variable in description.modelVariables}
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        fmpy.extract(path, self._folder.name)
        self._require_platform()

    def _require_platform(self) -> None:
        binaries = Path(self._folder.name, "binaries")
        here = fmpy.platform if self._is_fmi2 else fmpy.platform_tuple
        library = self.description.coSimulation.modelIdentifier + fmpy.sharedLibraryExtension
        if not (binaries / here / library).is_file():
            built = ", ".join(sorted(x.parent.name for x in binaries.glob("*/*"))) or "no platform"
            raise InputError(
                f"{self.path} has binaries for {built}, but this machine needs {here}. Export it "
                "for this platform. If it holds C sources, `fmpy compile` can build them."
            )

    def variable(self, name: str, role: str) -> Any:
        if (variable := self._variables.get(name)) is None:
            advice = suggest(str(name), self._variables)
            raise InputError(f"{role}: {self.path.name} has no variable {name!r}. {advice}".strip())
        if variable.type in _NOT_NUMBERS or variable.dimensions:
            kind = "an array" if variable.dimensions else f"a {variable.type}"
            raise InputError(f"{role}: {name!r} is {kind}, and only single numbers are supported.")
        return variable

    def named(self, causality: str) -> list[str]:
        return [name for name, x in self._variables.items() if x.causality == causality]

    def _by_type(self, names: Iterable[str]) -> dict[str, list[str]]:
        groups, whole = collections.defaultdict(list), "Integer" if self._is_fmi2 else "Int64"
        for name in names:
            kind = self._variables[name].type
            groups[whole if kind == "Enumeration" else kind].append(name)
        return groups

    def get(self, names: Iterable[str]) -> dict[str, float]:
        values: dict[str, float] = {}
        for kind, group in self._by_type(names).items():
            references = [self._variables[name].valueReference for name in group]
            values |= zip(group, getattr(self._fmu, f"get{kind}")(references), strict=True)
        return values

    def set(self, values: Mapping[str, float]) -> None:
        for kind, group in self._by_type(values).items():
            references = [self._variables[name].valueReference for name in group]
            convert = float if kind in REALS else int
            getattr(self._fmu, f"set{kind}")(references, [convert(values[name]) for name in group])

    def _load(self) -> Any:
        folder = os.getcwd()
        try:
            return instantiate_fmu(self._folder.name, self.description)
        except Exception as error:
            raise InputError(f"{self.path} cannot be loaded. {describe(error)}") from error
        finally:
            os.chdir(folder)  # FMPy stays in the library's folder if it fails

    def _free(self) -> None:
        fmu: Any = self._fmu
        if fmu is not None and fmu.component is not None:
            (fmu.fmi2FreeInstance if self._is_fmi2 else fmu.fmi3FreeInstance)(fmu.component)
            fmu.component = None

    def start(self, time: float, values: Mapping[str, float]) -> None:
        """A new instance, since many FMUs keep some of their state through their own reset."""
        self._free()
        if self._fmu is None:
            self._fmu = self._load()
        else:
            self._fmu.instantiate()
        fmu: Any = self._fmu
        if self._is_fmi2:
            fmu.setupExperiment(startTime=time)
        self.set(values)
        fmu.enterInitializationMode(**{} if self._is_fmi2 else {"startTime": time})
        fmu.exitInitializationMode()

    def advance(self, time: float, seconds: float) -> bool:
        """Whether the FMU asks for the simulation to end."""
        fmu: Any = self._fmu
        outcome = fmu.doStep(time, seconds)
        return not self._is_fmi2 and bool(outcome[1])

    def close(self) -> None:
        self._free()
        self._folder.cleanup()
