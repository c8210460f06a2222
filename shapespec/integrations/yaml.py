"""PyYAML picks its writer by the exact type, so it is taught our numbers."""

import sys

from shapespec.run.session import Session
from shapespec.run.standins import StandInFloat, StandInInt


def install(session: Session) -> None:
    yaml = sys.modules["yaml"]
    for dumper in (yaml.SafeDumper, yaml.Dumper):
        for cls in (StandInFloat, StandInInt):
            session.patches.set_item(
                dumper.yaml_representers, cls, lambda d, x: d.represent_data(x.real)
            )
