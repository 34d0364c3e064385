"""Build reactor.fmu in the working folder, with the C compiler `cc`.

python examples/reactor/build.py       for FMI 2
python examples/reactor/build.py 3     for FMI 3
"""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, tostring

import fmpy
from fmpy.fmi2 import FMU2Slave
from fmpy.fmi3 import FMU3Slave

# In the order of reactor.c: each one's name, type, causality and other attributes.
VARIABLES = [
    ("heating", "Real", "input", {"start": "0", "min": "0", "max": "8000"}),  # W
    ("cooler", "Boolean", "input", {"start": "false"}),
    ("reactor", "Real", "output", {}),  # K
    ("jacket", "Real", "output", {}),  # K
    ("product", "Real", "local", {}),  # kg, in the last step
    ("too_hot", "Boolean", "local", {}),
    ("feed", "Real", "parameter", {"start": "1"}),
    ("start_temperature", "Real", "parameter", {"start": "330"}),
    ("steps", "Integer", "local", {}),
]
FMI3_TYPES = {"Real": "Float64", "Integer": "Int32", "Boolean": "Boolean"}


def description(version: int) -> bytes:
    token = {"guid" if version == 2 else "instantiationToken": "reactor"}
    root = Element("fmiModelDescription", token, fmiVersion=f"{version}.0", modelName="reactor")
    SubElement(root, "CoSimulation", modelIdentifier="reactor")
    SubElement(root, "DefaultExperiment", startTime="0", stopTime="2000", stepSize="10")
    variables, structure = SubElement(root, "ModelVariables"), SubElement(root, "ModelStructure")
    outputs = SubElement(structure, "Outputs") if version == 2 else structure
    for reference, (name, kind, causality, attributes) in enumerate(VARIABLES):
        varies = "continuous" if kind == "Real" else "discrete"
        own = {"name": name, "valueReference": str(reference), "causality": causality}
        own["variability"] = "fixed" if causality == "parameter" else varies
        if version == 2:
            SubElement(SubElement(variables, "ScalarVariable", own), kind, attributes)
        else:
            SubElement(variables, FMI3_TYPES[kind], own | attributes)
        if causality == "output" and version == 2:
            SubElement(outputs, "Unknown", index=str(reference + 1))
        elif causality == "output":
            SubElement(outputs, "Output", valueReference=str(reference))
    return tostring(root)


def other_functions(version: int) -> str:
    """An FMU must export every function of the standard. These fail, unless reactor.c has them."""
    names = [x for x in dir(FMU2Slave if version == 2 else FMU3Slave) if x.startswith("fmi")]
    return "".join(f"__attribute__((weak)) int {name}(void) {{ return 3; }}\n" for name in names)


def build(path: Path, version: int = 2) -> Path:
    platform = fmpy.platform if version == 2 else fmpy.platform_tuple
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(path, "w") as archive:
        library = Path(folder, f"reactor{fmpy.sharedLibraryExtension}")
        flags = ["-shared", "-fPIC", "-O2", f"-DFMI_VERSION={version}", "-o", library]
        sources = [Path(__file__).with_name("reactor.c"), Path(folder, "others.c")]
        sources[1].write_text(other_functions(version))
        subprocess.run(["cc", *flags, *sources, "-lm"], check=True)
        archive.write(library, f"binaries/{platform}/{library.name}")
        archive.writestr("modelDescription.xml", description(version))
    return path


if __name__ == "__main__":
    print(build(Path("reactor.fmu"), int(sys.argv[1]) if sys.argv[1:] else 2))
