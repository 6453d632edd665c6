#!/usr/bin/env python3
"""Checks what the compiler does not: the engine's floors, circles of imports, and system calls outside `os`."""

import re
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

Name = tuple[str, ...]

ROOTS = [Path("kernels/src"), Path("engine/src"), Path("harness/src"), Path("server/src"), Path("cli")]
# From the lowest up. Every other module of the engine is below them all.
FLOORS = ["formats", "model", "experts", "sources", "runner", "text"]
SYSTEM_CALL = re.compile(r"\b(?:libc|rustix|memmap2|std::os)::")
USE = re.compile(r"^\s*(pub(?:\(\w+\))? )?use ([^;]+);", re.MULTILINE)
# A macro's `$crate` is resolved where the macro is used.
INLINE_PATH = re.compile(r"(?<!\$)\b(?:crate|super)(?:::\w+)+")


def paths_in(tree: str) -> Iterator[Name]:
    """Spells out the braces of a `use`."""
    stack: list[Name] = [()]
    path: Name = ()
    for word in re.findall(r"\bas \w+|\w+|[{},*]", tree + ","):
        if word == "{":
            stack.append(path)
        elif word in ",}":
            if len(path) > len(stack[-1]):
                yield path
            if word == "}":
                stack.pop()
            path = stack[-1]
        elif not word.startswith("as "):
            path += (word,)


class Crate:
    def __init__(self, root: Path) -> None:
        self.files: dict[Name, Path] = {}
        self.code: dict[Name, str] = {}
        for file in sorted(root.rglob("*.rs")):
            name = file.relative_to(root).with_suffix("").parts
            name = name[:-1] if name[-1] in ("mod", "lib") else name
            self.files[name] = file
            self.code[name] = re.sub(r"//.*", "", re.split(r"#\[cfg\(test\)\]\n.*mod \w+ \{", file.read_text())[0])

    def home(self, module: Name, path: Name) -> Name | None:
        """The file that defines what `module` calls `path`, through any re-exports. `None` is another crate."""
        if path[0] not in ("crate", "super", "self") and (*module, path[0]) not in self.files:
            return None
        for step in path:
            if step == "crate":
                module = ()
            elif step == "super":
                module = module[:-1]
            elif (*module, step) in self.files:
                module = (*module, step)
            elif step != "self":
                imports = (path for _, tree in USE.findall(self.code[module]) for path in paths_in(tree))
                source = next((path for path in imports if path[-1] == step), None)
                return self.home(module, source) if source else module
        return module

    def imports(self, module: Name) -> set[Name]:
        code = self.code[module]
        paths = [path for public, tree in USE.findall(code) if not public for path in paths_in(tree)]
        paths += [tuple(path.split("::")) for path in INLINE_PATH.findall(USE.sub("", code))]
        homes = (self.home(module, path) for path in paths)
        return {home for home in homes if home is not None and home != module}


def floor(module: Name) -> int:
    return FLOORS.index(module[0]) if module and module[0] in FLOORS else -1


def faults(root: Path) -> Iterator[str]:
    crate = Crate(root)
    graph = {module: crate.imports(module) for module in crate.files}
    for module, file in crate.files.items():
        if module[:1] != ("os",) and SYSTEM_CALL.search(crate.code[module]):
            yield f"{file} makes a system call outside `os`"
        if root.parts[0] == "engine" and module:
            above = (other for other in graph[module] if floor(other) > floor(module))
            yield from (f"{file} uses {crate.files[other]}, of a higher floor" for other in above)
    while True:
        try:
            TopologicalSorter(graph).prepare()
            return
        except CycleError as error:
            circle = error.args[1][::-1]
            yield "a circle of imports: " + " uses ".join(str(crate.files[module]) for module in circle)
            graph[circle[0]].remove(circle[1])


if __name__ == "__main__":
    sys.exit("\n".join(fault for root in ROOTS for fault in faults(root)) or None)
