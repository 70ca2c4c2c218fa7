"""Names the OpenCL devices, and decides which of them to offer. Every other one gets a reason."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import pyopencl as cl

from dselect.backends.opencl.probe import Listed
from dselect.backends.opencl.processors import are_one


@dataclass(frozen=True)
class Entry:
    """A device or driver of this machine. It is on offer unless it has a `reason` to be left out."""

    name: str | None  # A device that has failed the probe has none.
    driver: str
    device: cl.Device | None = None
    reason: str | None = None
    remedy: str | None = None

    @property
    def model(self) -> str | None:
        return None if self.device is None else self.device.name.strip()


def take_inventory(
    listed: Iterable[Listed], terms: Sequence[str], probe: Callable[[Listed], str | None]
) -> list[Entry]:
    """Every device, the preferred driver of each processor first.

    A probe takes a context, and so memory on a card that may be somebody else's. Those that the `terms` of
    DSELECT_DEVICES hide are therefore taken to work.
    """
    listed = sorted(listed, key=_preference)
    faults: dict[int, str | None] = {
        position: "offers no device" for position, each in enumerate(listed) if each.device is None
    }
    while True:  # A fault frees a name for the next device, which may be asked for in its turn.
        entries = list(_named(listed, faults))
        position = min(_to_probe(entries, terms) - faults.keys(), default=None)
        if position is None:
            return entries
        faults[position] = probe(listed[position])


def broken(driver: str, fault: str, device: cl.Device | None = None) -> Entry:
    return Entry(None, driver, device, fault, _remedy(fault))


def matching(entries: Sequence[Entry], term: str) -> list[Entry]:
    """The working devices that one lower-case term of DSELECT_DEVICES stands for.

    Drivers come before models, so that "intel" means Intel's runtime even where PoCL drives an Intel CPU.
    """
    working = [entry for entry in entries if entry.name is not None]
    by_name = [entry for entry in working if term in (entry.name, _kind(entry.device), "opencl")]
    by_driver = [entry for entry in working if term in entry.driver.lower()]
    by_model = [entry for entry in working if term in (entry.model or "").lower()]
    return by_name if by_name or re.fullmatch(r"(gpu|cl-cpu|accel)\d*", term) else by_driver or by_model


def without_duplicates(entries: Sequence[Entry]) -> list[Entry]:
    """Leaves each processor to the first driver that offers it. Twins under one driver both stay."""
    drivers: dict[Entry, list[cl.Platform]] = {}  # Those under which each offered device has been seen.
    decided = []
    for entry in entries:
        if entry.device is not None and entry.reason is None:
            device = entry.device
            unpaired = (owner for owner, seen in drivers.items() if device.platform not in seen)
            owner = next((each for each in unpaired if each.device and are_one(each.device, device)), entry)
            drivers.setdefault(owner, []).append(device.platform)
            if owner is not entry:
                remedy = f"DSELECT_DEVICES=cpu,{entry.name} uses this driver"
                entry = replace(entry, reason=f"the same processor as {owner.name}", remedy=remedy)
        decided.append(entry)
    return decided


def _named(listed: Sequence[Listed], faults: Mapping[int, str | None]) -> Iterator[Entry]:
    numbers: defaultdict[str | None, Iterator[int]] = defaultdict(itertools.count)
    for position, (_, driver, device) in enumerate(listed):
        if fault := faults.get(position):
            yield broken(driver, fault, device)
        else:
            yield Entry(f"{_kind(device)}{next(numbers[_kind(device)])}", driver, device)


def _to_probe(entries: Sequence[Entry], terms: Sequence[str]) -> set[int]:
    """The devices that are asked for, and those on which a name that is asked for depends."""
    wanted = [entry for term in terms or ["opencl"] for entry in matching(entries, term)]
    positions = {entries.index(entry) for entry in wanted}
    for named in (entry for entry in wanted if entry.name in terms):
        # "gpu1" is the second GPU that works, so a fault in an earlier one passes the name to a later one.
        # Its own probe speaks for the other cards of its driver.
        peers = [entry for entry in entries if entry.name and _kind(entry.device) == _kind(named.device)]
        if named is not peers[-1]:
            earlier = peers[: peers.index(named)]
            positions |= {entries.index(entry) for entry in earlier if entry.driver != named.driver}
    return positions


def _kind(device: cl.Device | None) -> str | None:
    if device is None:
        return None
    if device.type & cl.device_type.GPU:
        return "gpu"
    return "cl-cpu" if device.type & cl.device_type.CPU else "accel"


def _preference(listed: Listed) -> tuple[int, list[int]]:
    """PoCL runs our CPU kernel fastest, its newest version first. For a GPU, the vendor's own driver wins."""
    pocl = re.search(r"pocl (\d+)\.(\d+)", listed.driver.lower())
    if _kind(listed.device) == "cl-cpu":
        return (2, [-int(part) for part in pocl.groups()]) if pocl else (3, [])
    return int(bool(re.search("pocl|rusticl|clover", listed.driver.lower()))), []


def _remedy(fault: str) -> str:
    if "unknown target CPU" in fault:
        return "this PoCL is older than the processor: install the system's PoCL, or dselect's [intel] extra"
    if "SIGCHLD" in fault:
        return "leave SIGCHLD at its default, or install dselect's [intel] extra"
    if "offers no device" in fault:
        return (
            "check that its hardware is present and that this user may open it (on Linux, the render group)"
        )
    return "update or reinstall this driver, or remove it and its .icd file"
