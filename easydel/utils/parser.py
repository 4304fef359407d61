"""An argument parser made from dataclasses, which also reads dicts, JSON and YAML."""

import argparse
import dataclasses
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from easydel.utils import conversion
from easydel.utils.config_files import Bare, read_args, read_json_settings, read_yaml_settings
from easydel.utils.files import StrPath
from easydel.utils.text import did_you_mean

NEGATIVE_NUMBER = re.compile(r"-\.?\d")  # argparse's own pattern takes -1e-4 and -1,2 for flags


class _Convert(argparse.Action):
    kind: Any

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        words = [Bare(word) for word in values] if isinstance(values, list) else [Bare(values)]
        try:
            setattr(namespace, self.dest, conversion.convert(words[0] if len(words) == 1 else words, *self.kind))
        except ValueError as error:
            parser.error(str(error))


def _spellings(name: str) -> list[str]:
    return list(dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]))


class DataClassArgumentParser(argparse.ArgumentParser):
    """Each field becomes a flag. Its `metadata` may give `help` and `aliases`; `kwargs` go to `ArgumentParser`."""

    def __init__(self, dataclass_types: Any, **kwargs: Any) -> None:
        super().__init__(**{"allow_abbrev": False, **kwargs})
        self._negative_number_matcher = NEGATIVE_NUMBER
        self.dataclass_types = list(dataclass_types) if isinstance(dataclass_types, Iterable) else [dataclass_types]
        self._fields: dict[str, _Convert] = {}
        for cls in self.dataclass_types:
            if not (isinstance(cls, type) and dataclasses.is_dataclass(cls)):
                raise TypeError(f"dataclass_types must be a dataclass or a list of them, not {cls!r}.")
        self._kinds = {name: kind for cls in self.dataclass_types for name, kind in conversion.field_types(cls).items()}
        for cls in self.dataclass_types:
            group = self.add_argument_group(getattr(cls, "_argument_group_name", cls.__name__))
            for name, kind in conversion.field_types(cls).items():
                if kind != self._kinds[name]:
                    raise TypeError(f"Two dataclasses have a field {name!r}, with different types. Rename one.")
                if name in self._fields:
                    self._fields[name].default = argparse.SUPPRESS  # one flag sets both, and each keeps its default
                else:
                    self._add_field(group, cls.__dataclass_fields__[name], kind)

    def _add_field(self, group: Any, field: dataclasses.Field[Any], kind: Any) -> None:
        kinds, aliases = conversion.alternatives(kind), field.metadata.get("aliases", ())
        has_default = field.default is not dataclasses.MISSING
        choices = [conversion.spelling(choice) for each in kinds for choice in conversion.choices_of(each)]
        note = f" (default: {conversion.spelling(field.default)})" if has_default else ""
        action = self._fields[field.name] = group.add_argument(
            *_spellings(field.name),
            *([aliases] if isinstance(aliases, str) else aliases),
            action=_Convert,
            dest=field.name,
            nargs="*" if any(map(conversion.is_sequence, kinds)) else "?" if bool in kinds else None,
            const="true" if bool in kinds else None,
            default=field.default if has_default else argparse.SUPPRESS,
            metavar="{" + ",".join(choices) + "}" if choices else "BOOL" if bool in kinds else "VALUE",
            help=(field.metadata.get("help", "") + note).strip().replace("%", "%%"),
        )
        action.kind = kind, field.name
        if bool in kinds and f"no_{field.name}" not in self._kinds:
            negative = _spellings(f"no_{field.name}")
            group.add_argument(*negative, action="store_false", dest=field.name, default=argparse.SUPPRESS)

    def parse_args_into_dataclasses(
        self,
        args: Sequence[str] | None = None,
        return_remaining_strings: bool = False,
        look_for_args_file: bool = True,
        args_filename: StrPath | None = None,
        args_file_flag: str | None = None,
    ) -> tuple[Any, ...]:
        """An instance of each dataclass; then a namespace, if `add_argument` added flags; then the remaining strings.

        Arguments are read from `args_filename` (or else the script's `.args` file, if it has one), then from files
        named after `args_file_flag`, then from the command line. The last to set a field wins.
        """
        words = list(sys.argv[1:] if args is None else args)
        files: list[StrPath] = [args_filename] if args_filename else []
        if look_for_args_file and not files and sys.argv and Path(sys.argv[0]).name:
            beside_script = Path(sys.argv[0]).with_suffix(".args")
            files = [beside_script] if beside_script.is_file() else []
        if args_file_flag:
            finder = argparse.ArgumentParser(self.prog, add_help=False, allow_abbrev=False)
            finder.add_argument(args_file_flag, dest="files", action="append", default=[])
            found, words = finder.parse_known_args(words)
            files += found.files
        words = [word for file in files for word in read_args(file)] + words
        return self._parse_words(words, {}, return_remaining_strings)

    def parse_file_and_args(self, file: StrPath, args: Sequence[str] | None = None) -> tuple[Any, ...]:
        """A JSON or YAML file (by its ending), with flags that override it."""
        settings = read_json_settings(file) if Path(file).suffix.lower() == ".json" else read_yaml_settings(file)
        return self._parse_words(sys.argv[1:] if args is None else args, self._checked(settings, False, file), False)

    def _parse_words(self, words: Sequence[str], settings: dict[str, Any], remaining_too: bool) -> tuple[Any, ...]:
        namespace, remaining = self.parse_known_args(list(words), argparse.Namespace(**settings))
        if remaining and not remaining_too:
            hint = did_you_mean(remaining[0].split("=")[0], self._option_string_actions)
            raise ValueError(f"Unknown arguments: {' '.join(remaining)}.{hint}")
        values = vars(namespace)
        required = [name for cls in self.dataclass_types for name in conversion.required_fields(cls)]
        if missing := [f"--{name}" for name in required if name not in values]:
            self.error(f"the following arguments are required: {', '.join(missing)}")
        instances = [
            cls(**{name: values[name] for name in conversion.field_types(cls) if name in values})
            for cls in self.dataclass_types
        ]
        others = {name: value for name, value in values.items() if name not in self._kinds}
        return *instances, *([argparse.Namespace(**others)] if others else []), *([remaining] if remaining_too else [])

    def parse_dict(self, args: Mapping[str, Any], allow_extra_keys: bool = False) -> tuple[Any, ...]:
        values = conversion.by_field(args, self._kinds, allow_extra_keys)
        return tuple(conversion.instantiate(cls, values) for cls in self.dataclass_types)

    def parse_json_file(self, json_file: StrPath, allow_extra_keys: bool = False) -> tuple[Any, ...]:
        return self.parse_dict(self._checked(read_json_settings(json_file), allow_extra_keys, json_file))

    def parse_yaml_file(self, yaml_file: StrPath, allow_extra_keys: bool = False) -> tuple[Any, ...]:
        return self.parse_dict(self._checked(read_yaml_settings(yaml_file), allow_extra_keys, yaml_file))

    def _checked(self, settings: Mapping[str, Any], allow_extra_keys: bool, file: StrPath) -> dict[str, Any]:
        """A file's values in their fields' types. An error names the file."""
        try:
            values = conversion.by_field(settings, self._kinds, allow_extra_keys)
            return {name: conversion.convert(value, self._kinds[name], name) for name, value in values.items()}
        except ValueError as error:
            raise ValueError(f"{file}: {error}") from None
