"""A bundle's kernels as a C header and a source file, which need only the vendor's driver.

The source is the fixed C files of this package, followed by each plan as tables. Names and commands may come from
users, so all text passes through `_identifier`, `_comment` or `_string`.
"""

import re
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.resources import files
from string import Template

from finfarm.core import RefusedError, Role, Target, Tensor
from finfarm.core.plan import WORKSPACE, Argument, Buffer, Clear, Launch, Scalar, Setting, TensorMap
from finfarm.runtime.bundle import Contents, Winner

_LIBRARIES = {"nvidia": "-lcuda", "amd": "-lamdhip64"}
_PACKING = {"int": "<i", "i64": "<q", "float": "<f"}
_MAP_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}  # CUtensorMapDataType, by the size of an element
_TFLOAT32 = 11
_SWIZZLES = (0, 32, 64, 128)


def render(contents: Contents, name: str) -> tuple[str, str]:
    """The texts of NAME.h and NAME.c. Every function's name starts with NAME."""
    manifest = contents.manifest
    target = Target.parse(manifest.arch, manifest.num_cu)
    if target.platform not in _LIBRARIES:
        raise RefusedError("C is exported for a GPU, and these kernels are for the CPU")
    if not re.fullmatch(r"[A-Za-z][\w.-]*", name, re.ASCII):
        raise RefusedError(
            "the name of the C files must start with a letter, and have only letters, digits and _.-"
        )
    prefix = _identifier(name)
    functions = [_Function(_function_name(prefix, winner), winner, target) for winner in manifest.winners]
    header = Template(_part("header.h")).substitute(
        arch=target.arch,
        library=_LIBRARIES[target.platform],
        prefix=prefix,
        declarations="\n".join(function.declaration() for function in functions),
    )
    most = max(
        (len(launch.args) for winner in manifest.winners for launch in winner.plan.launches), default=0
    )
    used = {digest for winner in manifest.winners for digest in winner.objects}
    parts = [
        f'#include "{name}.h"\n\n#define MAX_ARGUMENTS {max(most, 1)}\nstatic const char arch[] = "{target.arch}";\n',
        *map(_part, ("plan.c", f"{target.platform}.c", "run.c")),
        *(_code_object(digest, contents.binaries[digest]) for digest in sorted(used)),
        *(function.definition() for function in functions),
    ]
    return header, "\n".join(parts)


@dataclass(frozen=True)
class _Function:
    name: str
    winner: Winner
    target: Target

    def declaration(self) -> str:
        problem, plan = self.winner.problem, self.winner.plan
        proof = "Verified on this shape." if self.winner.verified else "UNVERIFIED: predicted, and never run."
        lines = [
            problem.command,
            f"{proof} Solver: {self.winner.solver}. Pointers are aligned to {plan.alignment} bytes.",
            *(
                f"  {_parameter(t)}: {t.dtype.lower()}, shape {t.shape}, strides {t.strides}"
                for t in problem.tensors
            ),
            *(f"  scalar_{name}: usually {default}" for name, default in problem.scalars.items()),
        ]
        comment = "/* " + "\n * ".join(map(_comment, lines)) + "\n */"
        return f"{comment}\n#define {self.name}_WORKSPACE_BYTES ((size_t){plan.workspace})\n{self._prototype()};\n"

    def definition(self) -> str:
        plan = self.winner.plan
        units = self.target.num_cu if any(launch.cooperative for launch in plan.launches) else 0
        count = len(self.winner.problem.tensors) + bool(plan.workspace)
        scalars = [*map(_scalar, self.winner.problem.scalars), "0"]
        lines = [
            *(line for number, step in enumerate(plan.steps) for line in self._arguments(number, step)),
            "static const struct step steps[] = {",
            *(f"    {self._step(number, step)}," for number, step in enumerate(plan.steps)),
            "};",
            f"static struct plan plan = {_braced(['steps', len(plan.steps), count, plan.alignment, units, 'NULL'])};",
            f"const void *buffers[] = {_braced([*map(_parameter, self.winner.problem.tensors), WORKSPACE])};",
            f"const float scalars[] = {_braced(scalars)};",
            "return run(&plan, buffers, scalars, stream);",
        ]
        return "\n    ".join([f"{self._prototype()} {{", *lines]) + "\n}\n"

    def _prototype(self) -> str:
        problem = self.winner.problem
        tensors = (f"{'const ' * (t.role is Role.IN)}void *{_parameter(t)}" for t in problem.tensors)
        scalars = (f"float {_scalar(name)}" for name in problem.scalars)
        return f"int {self.name}(\n    {', '.join([*tensors, *scalars, 'void *workspace', 'void *stream'])})"

    def _step(self, number: int, step: Launch | Clear) -> str:
        if isinstance(step, Clear):
            return _fields(cleared_bytes=step.nbytes, argument_count=1, arguments=f"arguments_{number}")
        return _fields(
            code=_code_name(self.winner.objects[self.winner.plan.builds.index(step.build)]),
            kernel=_string(step.kernel),
            grid=_braced(step.grid),
            block=_braced(step.block or (step.threads, 1, 1)),
            shared_bytes=step.shared_bytes,
            cluster=step.cluster,
            cooperative=int(step.cooperative),
            early=int(step.early and self.target.has("early_start")),
            argument_count=len(step.args),
            arguments=f"arguments_{number}" if step.args else "NULL",
        )

    def _arguments(self, number: int, step: Launch | Clear) -> Iterator[str]:
        entries = []
        for position, argument in enumerate(step.args if isinstance(step, Launch) else (step.buffer,)):
            name = f"map_{number}_{position}"
            if isinstance(argument, TensorMap):
                yield f"static const struct tensor_map {name} = {_tensor_map(argument)};"
            entries.append(self._argument(argument, name))
        if entries:
            yield f"static const struct argument arguments_{number}[] = {_braced(entries)};"

    def _argument(self, argument: Argument, map_name: str) -> str:
        buffers = [*(tensor.name for tensor in self.winner.problem.tensors), WORKSPACE]
        match argument:
            case Scalar(ctype, value):
                bits = int.from_bytes(struct.pack(_PACKING[ctype], value), "little")
                return _fields(kind="CONSTANT", value=f"{bits:#x}")
            case Setting(name):
                return _fields(kind="SCALAR", index=list(self.winner.problem.scalars).index(name))
            case Buffer(None):
                return _fields(kind="CONSTANT")
            case Buffer(name, offset):
                return _fields(kind="BUFFER", index=buffers.index(str(name)), value=offset)
            case TensorMap(Buffer(name, offset)):
                return _fields(
                    kind="TENSOR_MAP", index=buffers.index(str(name)), value=offset, map=f"&{map_name}"
                )


def _tensor_map(m: TensorMap) -> str:
    lower, upper = m.corners or ((), ())
    arrays = {
        "box": m.box,
        "steps": m.steps,
        "shape": m.shape,
        "strides": m.strides,
        "lower": lower,
        "upper": upper,
    }
    return _fields(
        type=_TFLOAT32 if m.tf32 else _MAP_TYPES[m.element_bytes],
        swizzle=_SWIZZLES.index(m.swizzle),
        im2col=int(m.corners is not None),
        rank=len(m.shape),
        **{name: _braced(values) for name, values in arrays.items() if values},
    )


def _code_object(digest: str, binary: bytes) -> str:
    rows = (",".join(map(str, binary[start : start + 32])) for start in range(0, len(binary), 32))
    return (
        f"static const _Alignas(64) unsigned char {_code_name(digest)}[] = {{\n" + ",\n".join(rows) + "};\n"
    )


def _function_name(prefix: str, winner: Winner) -> str:
    """From the key, with its signs and points spelled out so that two keys give two names."""
    key = re.sub(r"(?<=-)-|(?<=\d[xe])-", "minus", winner.problem.key).replace(".", "point")
    return f"{prefix}_{_identifier(key)}"


def _part(file: str) -> str:
    return files(__name__).joinpath(file).read_text(encoding="utf-8")


def _code_name(digest: str) -> str:
    return f"code_{_identifier(digest[:16])}"


def _parameter(tensor: Tensor) -> str:
    return f"{tensor.role.value}_{_identifier(tensor.name)}"


def _scalar(name: str) -> str:
    return f"scalar_{_identifier(name)}"


def _braced(values: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, values))}}}"


def _fields(**values: object) -> str:
    return _braced(f".{name} = {value}" for name, value in values.items())


def _identifier(text: str) -> str:
    return re.sub(r"\W", "_", text, flags=re.ASCII)


def _comment(text: str) -> str:
    return re.sub(r"[^\w .,:()+-]", "_", text, flags=re.ASCII)


def _string(text: str) -> str:
    return '"' + re.sub(rb"\W", lambda match: b"\\%03o" % match[0][0], text.encode()).decode() + '"'
