"""A YAML file that can say on which line a key stands."""

from collections.abc import Sequence
from pathlib import Path

import yaml

from heron_bench.errors import InputError

Place = Sequence[str | int]

MOST_BYTES = 256 * 1024
MOST_DEPTH = 20
MOST_VALUES = 200_000


class Document:
    def __init__(self, path: Path) -> None:
        self.path = path
        if path.stat().st_size > MOST_BYTES:
            raise InputError(
                f"{path} is over the limit of {MOST_BYTES // 1024} kB for a benchmark."
            )
        content = path.read_bytes()
        try:
            self._limit_depth(content)
            self._root = yaml.compose(content, yaml.SafeLoader)
            self._check_nodes()
            self.data: object = yaml.safe_load(content)
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise InputError(f"{path}, line {line}: this is not YAML: {error.problem}.") from None
        except yaml.YAMLError:
            raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"{path}: a value is no valid date ({error}). Quote it.") from None

    def error(self, place: Place, message: str) -> InputError:
        """An error that names as much of `place` as the file really has, and its line."""
        node, line, shown = self._root, None, ""
        for part in place:
            if isinstance(node, yaml.MappingNode):
                found = [pair for pair in node.value if pair[0].value == str(part)]
                if not found:
                    break
                key, node = found[-1]
                line, shown = key.start_mark.line, f"{shown}.{part}"
            elif isinstance(node, yaml.SequenceNode) and isinstance(part, int):
                node = node.value[part]
                line, shown = node.start_mark.line, f"{shown}[{part}]"
        where = "" if line is None else f", line {line + 1}, {shown.lstrip('.')}"
        return InputError(f"{self.path}{where}: {message}")

    def _limit_depth(self, content: bytes) -> None:
        depth = 0
        for event in yaml.parse(content, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            self._check_depth(depth)

    def _check_depth(self, depth: int) -> None:
        if depth > MOST_DEPTH:
            raise InputError(f"{self.path} is nested deeper than the limit of {MOST_DEPTH}.")

    def _check_nodes(self) -> None:
        """Refuse repeated keys, which YAML drops in silence, and aliases that nest or multiply."""
        waiting, seen = [(self._root, 0)], 0
        while waiting:
            node, depth = waiting.pop()
            self._check_depth(depth)
            children = []
            if isinstance(node, yaml.SequenceNode):
                children = node.value
            elif isinstance(node, yaml.MappingNode):
                self._refuse_repeats([key for key, _ in node.value])
                children = [child for pair in node.value for child in pair]
            waiting.extend((child, depth + 1) for child in children)
            if (seen := seen + len(children)) > MOST_VALUES:
                raise InputError(f"{self.path} expands past the limit of {MOST_VALUES:,} values.")

    def _refuse_repeats(self, keys: list[yaml.Node]) -> None:
        seen = set()
        for key in keys:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise InputError(
                        f"{self.path}, line {key.start_mark.line + 1}: "
                        f'the key "{key.value}" appears twice. Keep one.'
                    )
                seen.add(key.value)
