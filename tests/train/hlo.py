"""Reading the optimised text of a compiled program."""

import re
from typing import NamedTuple

COLLECTIVES = ("all-reduce", "all-gather", "all-to-all", "reduce-scatter", "collective-")
# These rename or regroup buffers, and launch nothing.
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all", "add-dependency"}
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%\S+ = (.+?) ([a-z][a-z-]*)\(")
_COSMETIC = re.compile(r", metadata=\{.*?\}(?=,|$)|, frontend_attributes=\{.*?\}|/\*.*?\*/")


class Instruction(NamedTuple):
    shape: str
    kind: str
    text: str

    def called(self, role):
        return re.search(rf"\b{role}=%([\w.-]+)", self.text)[1]


class Program:
    def __init__(self, compiled):
        self.computations = {}
        for line in compiled.as_text().splitlines():
            if header := re.match(r"(ENTRY )?%([\w.-]+) .*\{$", line):
                current = self.computations["ENTRY" if header[1] else header[2]] = []
            elif found := _INSTRUCTION.match(line):
                current.append(Instruction(*found.groups(), line))
        self.all = [each for computation in self.computations.values() for each in computation]

    def counts(self):
        """The count of each loop, or None if only running tells."""
        found = (re.search(r'"known_trip_count":\{"n":"(\d+)"', each.text) for each in self.of_kind("while"))
        return [count and int(count[1]) for count in found]

    def waits(self):
        """What makes a GPU wait for the host: loops of unknown count, branches and callbacks."""
        loops = [each for each in self.of_kind("while") if "known_trip_count" not in each.text]
        callbacks = [
            each for each in self.of_kind("custom-call") if "callback" in each.text.split("metadata")[0]
        ]
        return [each.kind for each in loops + callbacks + self.of_kind("conditional", "send", "recv")]

    def of_kind(self, *kinds):
        return [each for each in self.all if each.kind.startswith(kinds)]

    def collectives(self):
        """Each collective's kind, once for the start and the end of one."""
        kinds = (each.kind.removesuffix("-start") for each in self.of_kind(*COLLECTIVES))
        return [kind for kind in kinds if not kind.endswith("-done")]

    def step(self):
        """What one step launches: the body of the outermost loop, or the whole program if it has none."""
        loops = [each for each in self.computations["ENTRY"] if each.kind == "while"]
        assert len(loops) <= 1
        body = self.computations[loops[0].called("body") if loops else "ENTRY"]
        return [each for each in body if each.kind not in _FREE]

    def spelled_out(self, instruction):
        """An instruction and all that it calls, whatever their names."""
        text = _COSMETIC.sub("", instruction.text)
        inner = [self.computations[name] for name in re.findall(r"(?:calls|to_apply)=%([\w.-]+)", text)]
        parts = sorted(self.spelled_out(each) for computation in inner for each in computation)
        return re.sub(r"%[\w.-]+|channel_id=\d+|(?<=parameter\()\d+", "", text) + str(parts).replace("\\", "")
