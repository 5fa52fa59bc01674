"""CUDA C++ with inline PTX, needing no header."""

from __future__ import annotations

from kgraph.analysis.shared import shared_memory
from kgraph.codegen import cuda_helpers
from kgraph.codegen.arguments import kernel_arguments
from kgraph.codegen.expressions import FLOAT_CALLS
from kgraph.codegen.walk import MEMORY_TYPES, Walk
from kgraph.errors import GraphError
from kgraph.graph import dims, ops
from kgraph.graph.descriptors import CHUNK, SWIZZLE_SPANS, MatrixDescriptor
from kgraph.graph.expr import Expr
from kgraph.graph.indexing import ELEMENT, LANE, WAVE
from kgraph.graph.kernel import KernelGraph
from kgraph.targets import target_of

_BUILT_IN = ("min", "max", "fmaf", "memcpy", "shared_memory", *FLOAT_CALLS.values())


class CudaKernel(Walk):
    def __init__(self, graph: KernelGraph, name: str) -> None:
        super().__init__(graph, (*cuda_helpers.NAMES, *_BUILT_IN))
        self._generated: dict[str, str] = {}  # wrappers whose text depends on an instruction's shape
        self._team = (0, graph.kernel.threads)  # the hardware barrier in use, and its thread count
        self.entry = self.source.identifier(f"{name.removesuffix('_kernel')}_kernel")
        bounds = f"__launch_bounds__({graph.kernel.threads}, {graph.kernel.resident})"
        head = f'extern "C" __global__ void {bounds} {self.entry}('
        with self.source.block(head, *self._signature(), ")"):
            self._prologue()
            if target_of(graph).starts_launches_early:
                self.source.line("follow_earlier_kernel();")
            self.declare(graph.root)
            self.section(graph.root)
        body = "\n".join([*self._generated.values(), *(line.text for line in self.source.blocks[0].lines)])
        self.definitions = "\n".join([cuda_helpers.needed_by(body), *self._generated.values()])

    def _signature(self) -> list[str]:
        tensor_maps, parameters, sizes = kernel_arguments(self.graph)
        if None in tensor_maps:
            raise GraphError("a bulk copy has no tensor map")
        bind, lines = self.source.bind, []
        for parameter in parameters:
            form = (
                "{}* __restrict__"
                if parameter.is_written
                else "const {}* __restrict__"
                if parameter.is_tensor
                else "{}"
            )
            lines.append(f"{form.format(MEMORY_TYPES[parameter.dtype])} {bind(parameter.name, parameter.name)}")
        lines[:0] = [f"const __grid_constant__ TensorMap {bind(m, f'{m.parameter}_map')}" for m in tensor_maps]
        lines += [f"{'int' if size.bits == 32 else 'i64'} {bind(size.data, size.data)}" for size in sizes]
        return [f"    {line}{',' if number < len(lines) else ''}" for number, line in enumerate(lines, 1)]

    def _prologue(self) -> None:
        source, coordinates = self.source, self.graph.coordinates
        offsets = shared_memory(self.graph).offsets
        if offsets:
            source.line("extern __shared__ __align__(1024) char shared_memory[];")
        for tag, offset in offsets.items():
            element = MEMORY_TYPES[self.dtype(tag)] if isinstance(coordinates[tag], dims.LDS) else "MBarrier"
            name = source.bind(tag, coordinates[tag].name or "buffer")
            source.line(f"{element}* const {name} = ({element}*)(shared_memory + {offset});")
        for tensor_map in kernel_arguments(self.graph).tensor_maps:
            source.line(f"prefetch_map(&{source.name_of(tensor_map)});")
        axes = self.graph.launch_axes()
        if len(axes) > 3:
            raise GraphError(f"a launch has three axes at most, not {len(axes)}; flatten some into one")
        for tag, letter in zip(axes, "xyz", strict=False):
            source.line(f"const int {source.bind(tag, coordinates[tag].name or 'workgroup')} = blockIdx.{letter};")
        wave = "threadIdx.x / 32"
        if self.graph.control.find(ops.Multiply):  # the shuffle tells the compiler that descriptors are uniform
            wave = f"__shfl_sync(~0u, {wave}, 0)"
        source.line(f"const int {source.bind(WAVE, 'wave')} = {wave}, {source.bind(LANE, 'lane')} = threadIdx.x % 32;")

    def operation(self, op: int) -> None:
        line = self.source.line
        match payload := self.graph.control[op]:
            case ops.Parallel():
                self._roles(op)
            case ops.Exchange():
                self._exchange(op, payload)
            case ops.Store(as_matrices=True):
                self._store_matrices(op, payload)
            case ops.Multiply():
                self._multiply(op, payload)
            case ops.BulkCopy():
                self._bulk_copy(op, payload)
            case ops.Barrier():
                line("sync_threads<{}, {}>();".format(*self._team) if self._team[0] else "__syncthreads();")
            case ops.Fence():
                self._pin(op)
                line(f"{payload.kind}_fence();")
            case ops.Commit():
                line(f"{payload.queue}_commit();")
            case ops.Wait():
                if self._follows_arithmetic(op):
                    line("keep_order();")
                line(f"{payload.queue}_wait<{payload.pending}>();")
                self._pin(op)
            case ops.InitBarrier():
                barrier = self.graph.coordinates[self.graph.mapper.need(op, dims.MBarrier)]
                line(f"init_barriers({self.name(op, dims.MBarrier)}, {barrier.size}, {barrier.arrivals});")
            case ops.Arrive():
                line(f"arrive_as_wave({self._barrier(op, payload.slot)});")
            case ops.ExpectBytes():
                line(f"expect_bytes({self._barrier(op, payload.slot)}, {payload.bytes});")
            case ops.WaitBarrier():
                line(f"wait_barrier({self._barrier(op, payload.slot)}, {self.text(payload.parity)});")
            case _:
                super().operation(op)

    def _barrier(self, op: int, slot: Expr) -> str:
        return f"&{self.name(op, dims.MBarrier)}[{self.text(slot)}]"

    def _roles(self, op: int) -> None:
        """setmaxnreg takes effect only where the roles are the branches of one if/else."""
        roles = sorted(self.graph.control.section(op), key=lambda tag: self.graph.control[tag].first_thread)
        outer, wave, threads, covered = self._team, self.source.name_of(WAVE), self.graph.kernel.threads or 1, 0
        for number, tag in enumerate(roles):
            role = self.graph.control[tag]
            if role.first_thread != covered or role.threads % self.indexer.wave_size:
                raise GraphError("roles must be whole wavefronts, and follow each other from thread 0")
            first, covered = covered // self.indexer.wave_size, covered + role.threads
            test = f"if ({wave} < {covered // self.indexer.wave_size})" if covered < threads or not number else ""
            with self.source.block(f"{'else' if number else ''} {test}".strip()):
                if first:
                    self.source.line(f"const int {self.source.bind(WAVE, f'{role.name}_wave')} = {wave} - {first};")
                if role.registers:
                    grows = role.registers * threads * self.graph.kernel.resident > target_of(self.graph).registers
                    self.source.line(f"{'take' if grows else 'give_up'}_registers<{role.registers}>();")
                self._team = (number + 1, role.threads)
                self.section(tag)
        self._team = outer

    def _follows_arithmetic(self, wait: int) -> bool:
        """Whether tiles were worked on since the last product was issued or waited for."""
        control, section = self.graph.control, self.flow.siblings[wait]
        for op in reversed(section[: section.index(wait)]) if control[wait].queue is ops.Queue.MATRIX else ():
            if getattr(control[op], "queue", None) is ops.Queue.MATRIX:
                return False
            if isinstance(control[op], ops.Assign) and self.graph.shape(self.graph.mapper.need(op, "dest")):
                return True
        return False

    def _pin(self, op: int) -> None:
        for link in (link for link in self.graph.mapper.of_op(op) if link.role == "dest"):
            self.source.line(f"pin({self.source.name_of(link.dimension)}{'.word' * self.is_packed(link.dimension)});")

    def _exchange(self, op: int, payload: ops.Exchange) -> None:
        dest, name = self.graph.mapper.need(op, "dest"), self.name(op, "dest")

        def exchange(value: str) -> None:
            other = f"__shfl_xor_sync(~0u, {value}, {payload.lane_mask})"
            self.source.line(f"{value} = {self.combined(payload.combine, self.dtype(dest), value, other)};")

        if not self.graph.shape(dest):
            exchange(name)
            return
        with self.each_register(dest):
            exchange(f"{name}[e]")

    def _store_matrices(self, op: int, payload: ops.Store) -> None:
        tile = self.graph.mapper.need(op, dims.MacroTile)
        with self.each_register(tile, payload.width) as first:
            offset = self.thread_address(op).offset.substitute(first)
            row = f"&{self.name(op, dims.LDS)}[{self.printer(offset)}]"
            self.source.line(f"store_matrices({row}, {self.words(tile, first[ELEMENT])});")

    def _multiply(self, op: int, payload: ops.Multiply) -> None:
        def operand(role: str, value: MatrixDescriptor | Expr) -> str:
            if isinstance(value, Expr):
                return self.words(self.graph.mapper.need(op, role), self.indexer.resolve(value))
            fields = f"{value.leading_offset}, {value.stride_offset}, {SWIZZLE_SPANS.index(value.swizzle) + 1}"
            return f"descriptor<{fields}>({self.name(op, role)}, {self.text(value.start // CHUNK)})"

        transposes = [value.transposed for value in (payload.lhs, payload.rhs) if isinstance(value, MatrixDescriptor)]
        instruction = target_of(self.graph).instruction(payload.instruction)
        name, wrapper = cuda_helpers.wgmma(instruction, lhs_in_registers=len(transposes) == 1)
        self._generated[name] = wrapper
        total = self.words(self.graph.mapper.need(op, "dest"), self.indexer.resolve(payload.first_accumulator))
        lhs, rhs, accumulate = operand("lhs", payload.lhs), operand("rhs", payload.rhs), self.text(payload.accumulate)
        self.source.line(f"{name}<{', '.join(str(int(flag)) for flag in transposes)}>({total}, {accumulate},")
        self.source.line(f"    {lhs},")
        self.source.line(f"    {rhs});")

    def _bulk_copy(self, op: int, payload: ops.BulkCopy) -> None:
        corner = [self.printer(index) for index in self.indexer.box_corner(op)]
        storing = isinstance(payload, ops.StoreTileFromLDS)
        name, wrapper = cuda_helpers.bulk_copy(len(corner), "add" if payload.atomic else "store" if storing else "load")
        self._generated[name] = wrapper
        ends = [f"&{self.source.name_of(payload.tensor_map)}", self.name(op, dims.LDS), self.text(payload.start)]
        ends += [self._barrier(op, payload.slot)] if isinstance(payload, ops.LoadTileDirect2LDS) else []
        self.source.line(f"{name}({', '.join(ends + corner)});")
