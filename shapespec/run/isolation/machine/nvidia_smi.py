"""`nvidia-smi` for idle cards. It runs as a program, and is given their facts as JSON."""

from __future__ import annotations

import argparse
import json
import sys
from typing import Any

Field = tuple[object, str]  # a value and its unit


def fields_of(facts: dict[str, Any], index: int) -> dict[str, Field]:
    total = facts["mebibytes"]
    return {
        "index": (index, ""),
        "count": (len(facts["uuids"]), ""),
        "name": (facts["name"], ""),
        "uuid": (facts["uuids"][index], ""),
        "pci.bus_id": (f"00000000:{index + 1:02X}:00.0", ""),
        "driver_version": (facts["driver"], ""),
        "compute_cap": (facts["capability"], ""),
        "memory.total": (total, "MiB"),
        "memory.free": (total, "MiB"),
        "memory.used": (0, "MiB"),
        "memory.reserved": (0, "MiB"),
        "utilization.gpu": (0, "%"),
        "utilization.memory": (0, "%"),
        "temperature.gpu": (30, ""),
        "power.draw": ("50.00", "W"),
    }


def query(cards: list[dict[str, Field]], names: list[str], style: str) -> list[str]:
    def field(card: dict[str, Field], name: str) -> Field:
        return card.get(name.removeprefix("gpu_"), ("[N/A]", ""))

    def cell(value: object, unit: str) -> str:
        return f"{value} {unit}" if unit and "nounits" not in style else str(value)

    units = [field(cards[0], name)[1] if cards else "" for name in names]
    header = [f"{name} [{unit}]" if unit else name for name, unit in zip(names, units, strict=True)]
    rows = [[cell(*field(card, name)) for name in names] for card in cards]
    return [", ".join(row) for row in [header] * ("noheader" not in style) + rows]


def main(facts: dict[str, Any], arguments: list[str]) -> list[str]:
    parser = argparse.ArgumentParser("nvidia-smi", add_help=False, allow_abbrev=False)
    for flags in (["--query-gpu"], ["--query-compute-apps"], ["--format"], ["-i", "--id"]):
        parser.add_argument(*flags, default="")
    parser.add_argument("-L", "--list-gpus", action="store_true")
    parser.add_argument("-q", "--query", action="store_true")
    options = parser.parse_known_args(arguments)[0]
    cards = [fields_of(facts, index) for index in range(len(facts["uuids"]))]
    if options.id:
        wanted = options.id.split(",")
        cards = [c for c in cards if str(c["index"][0]) in wanted or c["uuid"][0] in wanted]
    if names := options.query_gpu or options.query_compute_apps:
        names = [name.strip() for name in names.split(",")]
        return query(cards if options.query_gpu else [], names, options.format)
    if options.list_gpus:
        return [f"GPU {c['index'][0]}: {c['name'][0]} (UUID: {c['uuid'][0]})" for c in cards]
    total = facts["mebibytes"]
    if options.query:
        sizes = {"Total": total, "Reserved": 0, "Used": 0, "Free": total}
        usage = ["    FB Memory Usage", *(f"        {k:<34}: {n} MiB" for k, n in sizes.items())]
        name = f"    {'Product Name':<38}: {facts['name']}"
        return [line for c in cards for line in (f"GPU {c['pci.bus_id'][0]}", name, *usage)]
    return [
        f"NVIDIA-SMI {facts['driver']}    Driver Version: {facts['driver']}    CUDA Version: 13.0",
        *(f"| {c['index'][0]:>3}  {c['name'][0]} | 0MiB / {total}MiB | 0% |" for c in cards),
    ]


if __name__ == "__main__":
    for line in main(json.loads(sys.argv[1]), sys.argv[2:]):
        print(line)
