"""A bundle's kernels as a C header and a source file, which need only the vendor's driver.

The source is the fixed C files of this package, followed by each plan as tables. Names and commands may come from
users, so all text passes through `_identifier`, `_comment` or `_string`.
"""

import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from itertools import starmap
from string import Template

from finfarm.core import RefusedError, Role, Target, Tensor
from finfarm.core.expression import Expression, formula
from finfarm.core.plan import WORKSPACE, Argument, Buffer, Clear, Launch, Plan, Scalar, Setting, TensorMap
from finfarm.runtime.bundle import Contents, Winner
from finfarm.runtime.traced import Traced

_LIBRARIES = {"nvidia": "-lcuda", "amd": "-lamdhip64"}
_PACKING = {"int": "<i", "i64": "<q", "float": "<f"}
_MAP_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}  # CUtensorMapDataType, by the size of an element
_TFLOAT32 = 11
_UNVERIFIED = "UNVERIFIED: predicted, and never run."
_OPERATIONS = {  # those of sizes.c
    **{"+": "ADD", "-": "SUBTRACT", "*": "MULTIPLY", "/": "DIVIDE", "%": "MODULO"},
    **{"<<": "SHIFT_LEFT", ">>": "SHIFT_RIGHT"},
    **{"min": "MINIMUM", "max": "MAXIMUM", "bit_length": "BIT_LENGTH"},
}
_SWIZZLES = (0, 32, 64, 128)


def render(contents: Contents, dynamic: Sequence[Traced], name: str) -> tuple[str, str]:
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
    functions += [
        _DynamicFunction(f"{_function_name(prefix, each.winner)}_dynamic", each.winner, target, each)
        for each in dynamic
    ]
    header = Template(_part("header.h")).substitute(
        arch=target.arch,
        library=_LIBRARIES[target.platform],
        prefix=prefix,
        declarations="\n".join(function.declaration() for function in functions),
    )
    winners = [function.winner for function in functions]
    most = max((len(launch.args) for winner in winners for launch in winner.plan.launches), default=0)
    used = {digest for winner in winners for digest in winner.objects}
    parts = [
        f'#include "{name}.h"\n\n#define MAX_ARGUMENTS {max(most, 1)}\nstatic const char arch[] = "{target.arch}";\n',
        *map(_part, ("plan.c", f"{target.platform}.c", "run.c", *["sizes.c"] * bool(dynamic))),
        *(_code_object(digest, contents.binaries[digest]) for digest in sorted(used)),
        *(function.definition() for function in functions),
    ]
    return header, "\n".join(parts)


@dataclass(frozen=True)
class _Function:
    """For one size. Its tables are static."""

    name: str
    winner: Winner
    target: Target

    @property
    def _plan(self) -> Plan:
        return self.winner.plan

    def declaration(self) -> str:
        proof = "Verified on this shape." if self.winner.verified else _UNVERIFIED
        layouts = (f"shape {t.shape}, strides {t.strides}" for t in self.winner.problem.tensors)
        workspace = f"#define {self.name}_WORKSPACE_BYTES ((size_t){self._plan.workspace})"
        return f"{self._description(proof, layouts)}\n{workspace}\n{self._prototype()};\n"

    def definition(self) -> str:
        return _function(self._prototype(), self._body("static const"))

    def _description(self, proof: str, layouts: Iterable[str]) -> str:
        problem = self.winner.problem
        lines = [
            _comment(problem.command),
            _comment(
                f"{proof} Solver: {self.winner.solver}. Pointers are aligned to {self._plan.alignment} bytes."
            ),
            *(
                f"  {_parameter(t)}: {t.dtype.lower()}, {text}"
                for t, text in zip(problem.tensors, layouts, strict=True)
            ),
            *(_comment(f"  {_scalar(name)}: usually {default}") for name, default in problem.scalars.items()),
        ]
        return "/* " + "\n * ".join(lines) + "\n */"

    def _body(self, storage: str) -> list[str]:
        plan, problem = self._plan, self.winner.problem
        units = self.target.num_cu if any(launch.cooperative for launch in plan.launches) else 0
        count = f"{len(problem.tensors)} + ({plan.workspace} > 0)"
        fields = ["steps", len(plan.steps), count, plan.alignment, units, "&loaded"]
        return [
            *(
                f"{storage} {table}"
                for number, step in enumerate(plan.steps)
                for table in self._arguments(number, step)
            ),
            f"{storage} struct step steps[] = {{",
            *(f"    {self._step(number, step)}," for number, step in enumerate(plan.steps)),
            "};",
            "static struct loaded *loaded;",
            f"{storage} struct plan plan = {_braced(fields)};",
            f"const void *buffers[] = {_braced([*map(_parameter, problem.tensors), WORKSPACE])};",
            f"const float scalars[] = {_braced([*map(_scalar, problem.scalars), 0])};",
            "return run(&plan, buffers, scalars, stream);",
        ]

    def _prototype(self, *sizes: str) -> str:
        problem = self.winner.problem
        tensors = (f"{'const ' * (t.role is Role.IN)}void *{_parameter(t)}" for t in problem.tensors)
        scalars = (f"float {_scalar(name)}" for name in problem.scalars)
        return f"int {self.name}(\n    {', '.join([*tensors, *scalars, *sizes, 'void *workspace', 'void *stream'])})"

    def _step(self, number: int, step: Launch | Clear) -> str:
        if isinstance(step, Clear):
            return _fields(cleared_bytes=step.nbytes, argument_count=1, arguments=f"arguments_{number}")
        return _fields(
            code=_code_name(self.winner.objects[self._plan.builds.index(step.build)]),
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
                yield f"struct tensor_map {name} = {_tensor_map(argument)};"
            entries.append(self._argument(argument, name))
        if entries:
            yield f"struct argument arguments_{number}[] = {_braced(entries)};"

    def _argument(self, argument: Argument, map_name: str) -> str:
        buffers = [*(tensor.name for tensor in self.winner.problem.tensors), WORKSPACE]
        match argument:
            case Scalar(_, value) if isinstance(value, Expression):
                return _fields(kind="CONSTANT", value=value)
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


@dataclass(frozen=True)
class _DynamicFunction(_Function):
    """For any batch and image. Its tables are filled in at each call, from the array `v`."""

    traced: Traced

    @property
    def _plan(self) -> Plan:
        return self.traced.plan

    @property
    def _sizes(self) -> list[str]:
        return [f"int64_t {size.symbol}" for size in self.traced.sizes]

    def declaration(self) -> str:
        proof = (
            "On any size; verified on this one and on edge cases." if self.winner.verified else _UNVERIFIED
        )
        layouts = (
            f"shape ({', '.join(map(formula, t.shape))}), dense, channels {'last' if t.channels_last else 'first'}"
            for t in self.traced.tensors
        )
        prototypes = f"{self._prototype(*self._sizes)};\n{self._workspace_prototype()};\n"
        return f"{self._description(proof, layouts)}\n{prototypes}"

    def definition(self) -> str:
        traced, name = self.traced, f"{self.name}_sizes"
        sizes = ", ".join(size.symbol for size in traced.sizes)
        start = [f"int64_t v[{len(traced.trace.expressions)}];", f"TRY({name}(v, {sizes}));"]
        functions = {
            f"static int {name}(int64_t *v, {', '.join(self._sizes)})": [*self._statements(), "return 0;"],
            self._workspace_prototype(): [*start, f"*bytes = (size_t){self._plan.workspace};", "return 0;"],
            self._prototype(*self._sizes): [*start, *self._body("const")],
        }
        return "\n".join(starmap(_function, functions.items()))

    def _statements(self) -> Iterator[str]:
        yield from (f"REQUIRE(({size} = {size.symbol}) > 0);" for size in self.traced.sizes)
        for step in self.traced.steps:
            left, right = (each if isinstance(each, Expression) else int(each) for each in step.operands)
            if isinstance(step, Expression):
                yield f"TRY(compute(&{step}, {left}, {_OPERATIONS[step.symbol]}, {right}));"
            else:
                yield f"REQUIRE({left} {step.symbol} {right});"

    def _workspace_prototype(self) -> str:
        return f"int {self.name}_workspace_bytes(\n    {', '.join(self._sizes)}, size_t *bytes)"


def _function(prototype: str, body: Iterable[str]) -> str:
    return "\n    ".join([f"{prototype} {{", *body]) + "\n}\n"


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
