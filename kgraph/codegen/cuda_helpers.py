"""The named wrappers around inline PTX. A kernel's source holds only those that it calls."""

from __future__ import annotations

import re
import textwrap
from typing import Literal

from kgraph.targets.records import MatrixInstruction

# Each definition comes after those that it uses.
_DEFINITIONS = {
    "DEVICE": "#define DEVICE __device__ __forceinline__",
    "u32": "typedef unsigned int u32;",
    "u64": "typedef unsigned long long u64;",
    "i64": "typedef long long i64;",
    "f16": "struct f16 { unsigned short bits; };",
    "bf16": "struct bf16 { unsigned short bits; };",
    "u8": "typedef unsigned char u8;",
    "MBarrier": "struct MBarrier { u64 state; };",
    "TensorMap": "struct __align__(64) TensorMap { u64 fields[16]; };",
    "widen": """
DEVICE float widen(f16 x) { float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits)); return y; }
DEVICE float widen(bf16 x) { return __uint_as_float((u32)x.bits << 16); }""",
    "pack": """
template <class T> DEVICE u32 pack(float low, float high);
template <> DEVICE u32 pack<f16>(float low, float high) {
  u32 pair; asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low)); return pair;
}
template <> DEVICE u32 pack<bf16>(float low, float high) {
  u32 pair; asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low)); return pair;
}""",
    "narrow": "template <class T> DEVICE T narrow(float x) { return T{(unsigned short)pack<T>(x, 0.0f)}; }",
    "philox_byte": """
// One of the 16 bytes of a Philox4x32-10 block.
DEVICE int philox_byte(u32 k0, u32 k1, u32 c0, u32 c1, u32 c2, u32 c3, u32 byte) {
  #pragma unroll
  for (int round = 0; round < 10; ++round, k0 += 0x9E3779B9, k1 += 0xBB67AE85) {
    const u64 first = (u64)c0 * 0xD2511F53, second = (u64)c2 * 0xCD9E8D57;
    c0 = (u32)(second >> 32) ^ c1 ^ k0, c1 = (u32)second, c2 = (u32)(first >> 32) ^ c3 ^ k1, c3 = (u32)first;
  }
  return (byte & 8 ? (byte & 4 ? c3 : c2) : (byte & 4 ? c1 : c0)) >> byte % 4 * 8 & 255;
}""",
    "Packed": """
// 16-bit elements, two to a register. They are set in order, so that each pair takes one conversion.
template <class T, int N> struct Packed {
  u32 word[(N + 1) / 2];
  float low;
  DEVICE float operator[](int e) const { return widen(T{(unsigned short)(word[e / 2] >> e % 2 * 16)}); }
  DEVICE void set(int e, float x) {
    if (e % 2 == 0) low = x;
    if (e % 2 == 1 || e == N - 1) word[e / 2] = pack<T>(low, x);
  }
};""",
    "floor_mod": """
template <class T> DEVICE T floor_mod(T a, T b) { T r = a % b; return r && (r ^ b) < 0 ? r + b : r; }""",
    "floor_div": "template <class T> DEVICE T floor_div(T a, T b) { return (a - floor_mod(a, b)) / b; }",
    "divide": """
DEVICE float divide(float a, float b) {
  float y; asm("div.full.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b)); return y;
}""",
    "fast_exp2": """
DEVICE float fast_exp2(float x) { float y; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }""",
    "fast_exp": "DEVICE float fast_exp(float x) { return fast_exp2(x * 1.44269504f); }",
    "Words": "template <class R, int N> struct __align__(4 * N) Words { R at[N]; };",
    "load_words": """
template <int N, class R, class F = int>
DEVICE void load_words(R* to, const void* from, bool valid = true, F fill = 0) {
  Words<R, N> words;
  for (int w = 0; w < N; ++w) words.at[w] = fill;
  if (valid) words = *(const Words<R, N>*)from;
  for (int w = 0; w < N; ++w) to[w] = words.at[w];
}""",
    "store_words": """
template <int N, class R> DEVICE void store_words(void* to, const R* from) {
  Words<R, N> words;
  for (int w = 0; w < N; ++w) words.at[w] = from[w];
  *(Words<R, N>*)to = words;
}""",
    "store_to_tensor": """
// Left to itself, the compiler splits a masked store of several words into one store for each.
template <int N, class R> DEVICE void store_to_tensor(void* to, const R* from) {
  u32 w[N];
  memcpy(w, from, sizeof w);
  if constexpr (N == 1) store_words<1>(to, from);
  if constexpr (N == 2) asm volatile("st.global.v2.b32 [%0], {%1, %2};" :: "l"(to), "r"(w[0]), "r"(w[1]) : "memory");
  if constexpr (N == 4)
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};"
                 :: "l"(to), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]) : "memory");
}""",
    "address_of": "DEVICE u32 address_of(const void* shared) { return (u32)__cvta_generic_to_shared(shared); }",
    "store_matrices": """
DEVICE void store_matrices(void* row, const u32* pairs) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :: "r"(address_of(row)), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory");
}""",
    "sync_threads": """
template <int ID, int THREADS> DEVICE void sync_threads() {
  asm volatile("bar.sync %0, %1;" :: "n"(ID), "n"(THREADS) : "memory");
}""",
    "init_barriers": """
DEVICE void init_barriers(MBarrier* first, int slots, int arrivals) {
  for (int slot = 0; slot < slots; ++slot)
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(address_of(first + slot)), "r"(arrivals) : "memory");
}""",
    "arrive_as_wave": """
DEVICE void arrive_as_wave(MBarrier* barrier) {
  __syncwarp();
  if (threadIdx.x % 32 == 0)
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(address_of(barrier)) : "memory");
}""",
    "expect_bytes": """
DEVICE void expect_bytes(MBarrier* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               :: "r"(address_of(barrier)), "r"(bytes) : "memory");
}""",
    "wait_barrier": """
DEVICE void wait_barrier(MBarrier* barrier, int parity) {
  asm volatile("{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra AGAIN; }"
               :: "r"(address_of(barrier)), "r"(parity) : "memory");
}""",
    "proxy_fence": 'DEVICE void proxy_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }',
    "matrix_fence": 'DEVICE void matrix_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }',
    "matrix_commit": 'DEVICE void matrix_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }',
    "matrix_wait": """
template <int N>
DEVICE void matrix_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(N) : "memory"); }""",
    "keep_order": """
// Ends a basic block. Without it ptxas moves a wait above the arithmetic that was to run before it.
DEVICE void keep_order() {
  asm volatile("{ .reg .pred p; .reg .u32 now; AGAIN: mov.u32 now, %clock; setp.eq.u32 p, now, 0; @p bra.uni AGAIN; }");
}""",
    "follow_earlier_kernel": """
// A kernel may be started early. No load may be lifted above this wait, not even one of a read-only tensor.
DEVICE void follow_earlier_kernel() {
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
  keep_order();
}""",
    "prefetch_map": """
DEVICE void prefetch_map(const TensorMap* map) {
  if (threadIdx.x == 0) asm volatile("prefetch.tensormap [%0];" :: "l"(map));
}""",
    "atomic_add": """
DEVICE void atomic_add(float* to, float x) { asm volatile("red.global.add.f32 [%0], %1;" :: "l"(to), "f"(x)); }
DEVICE void atomic_add(int* to, int x) { asm volatile("red.global.add.s32 [%0], %1;" :: "l"(to), "r"(x)); }""",
    "store_commit": 'DEVICE void store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }',
    "store_wait": """
template <int N>
DEVICE void store_wait() { asm volatile("cp.async.bulk.wait_group.read %0;" :: "n"(N) : "memory"); }""",
    "take_registers": """
template <int N> DEVICE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(N)); }""",
    "give_up_registers": """
template <int N> DEVICE void give_up_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(N)); }""",
    "pin": """
// Keeps the compiler from moving a use of these registers across a fence or a wait.
DEVICE void pin(float& x) { asm volatile("" : "+f"(x) :: "memory"); }
DEVICE void pin(u32& x) { asm volatile("" : "+r"(x) :: "memory"); }
template <class R, int N> DEVICE void pin(R (&tile)[N]) {
  #pragma unroll
  for (int e = 0; e < N; ++e) pin(tile[e]);
}""",
    "descriptor": """
// `start` counts 16 bytes from the buffer, so that each instruction's descriptor costs one addition.
template <u32 LEADING, u64 STRIDE, u64 SWIZZLE> DEVICE u64 descriptor(const void* buffer, u32 start) {
  const u32 low = (address_of(buffer) & 0x3FFFF) / 16 + (LEADING / 16 << 16) + start;
  return low | STRIDE / 16 << 32 | SWIZZLE << 62;
}""",
}
_EIGHT_BIT = """DEVICE float widen({name} x) {{
  u32 pair; asm("cvt.rn.f16x2.{format}x2 %0, %1;" : "=r"(pair) : "h"((unsigned short)x.bits));
  return widen(f16{{(unsigned short)pair}});
}}
template <> DEVICE {name} narrow<{name}>(float x) {{
  unsigned short pair; asm("cvt.rn.satfinite.{format}x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x));
  return {name}{{(u8)pair}};
}}"""
_DEFINITIONS |= {
    name: f"struct {name} {{ u8 bits; }};\n" + _EIGHT_BIT.format(name=name, format=format)
    for name, format in (("f8", "e4m3"), ("bf8", "e5m2"))
}
NAMES = (*_DEFINITIONS, *(f"bulk_{way}_{rank}d" for way in ("load", "store", "add") for rank in range(1, 6)))


def needed_by(code: str) -> str:
    needed: list[str] = []
    words = set(re.findall(r"\w+", code))
    for name, definition in reversed(_DEFINITIONS.items()):
        if name in words:
            needed.insert(0, definition.strip())
            words.update(re.findall(r"\w+", definition))
    return "\n".join(needed) + "\n"


def _wrapped(items: list[str], quote: str = "") -> str:
    lines = textwrap.wrap(", ".join(items), 104)
    return "\n      ".join(f"{quote}{line}{quote}" for line in lines)


def wgmma(instruction: MatrixInstruction, lhs_in_registers: bool) -> tuple[str, str]:
    """The name and text of the wrapper for one instruction."""
    name = instruction.name + "_from_registers" * lhs_in_registers
    count = instruction.accumulator.registers
    lhs = [f'"r"(a[{number}])' for number in range(instruction.lhs.registers // 2)] if lhs_in_registers else ['"l"(a)']
    flags = ["TRANSPOSE_B"] if lhs_in_registers else ["TRANSPOSE_A", "TRANSPOSE_B"]
    operands = {"f8": "e4m3", "bf8": "e5m2"}.get(instruction.dtype, instruction.dtype)
    inputs = ['"r"(accumulate)', *lhs, '"l"(b)', *(f'"n"({flag})' for flag in flags if instruction.transposes)]
    accumulate, *slots = (f"%{count + number}" for number in range(len(inputs)))
    a = f"{{{', '.join(slots[: len(lhs)])}}}" if lhs_in_registers else slots[0]
    shape = f"m{instruction.m}n{instruction.n}k{instruction.k}.f32.{operands}.{operands}"
    template, lhs_type = ", ".join(f"int {flag}" for flag in flags), "const u32*" if lhs_in_registers else "u64"
    totals = _wrapped([f"%{number}" for number in range(count)], quote='"')
    outputs = _wrapped([f'"+f"(d[{number}])' for number in range(count)])
    text = f"""template <{template}>
DEVICE void {name}(float* d, int accumulate, {lhs_type} a, u64 b) {{
  asm volatile("{{ .reg .pred p; setp.ne.b32 p, {accumulate}, 0; wgmma.mma_async.sync.aligned.{shape} {{"
      {totals}
      "}}, {a}, {slots[len(lhs)]}, {", ".join(["p", "1", "1", *slots[len(lhs) + 1 :]])}; }}"
    : {outputs}
    : {", ".join(inputs)});
}}
"""
    return name, text


def bulk_copy(rank: int, way: Literal["load", "store", "add"]) -> tuple[str, str]:
    name, loading = f"bulk_{way}_{rank}d", way == "load"
    corner = [f"x{axis}" for axis in range(rank)]
    box = f"[%0, {{{', '.join(f'%{2 + axis}' for axis in range(rank))}}}]"
    copy = f"async.bulk.tensor.{rank}d"
    instruction = {
        "load": f"cp.{copy}.shared::cluster.global.mbarrier::complete_tx::bytes [%1], {box}, [%{2 + rank}]",
        "store": f"cp.{copy}.global.shared::cta.bulk_group {box}, [%1]",
        "add": f"cp.reduce.{copy}.global.shared::cta.add.bulk_group {box}, [%1]",
    }[way]
    parameters = ["const TensorMap* map, void* buffer, u32 start", *["MBarrier* barrier"] * loading]
    inputs = ['"l"(map), "r"(address_of(buffer) + start)', *(f'"r"({index})' for index in corner)]
    text = f"""DEVICE void {name}({", ".join(parameters + [f"int {index}" for index in corner])}) {{
  asm volatile("{instruction};"
               :: {", ".join(inputs + ['"r"(address_of(barrier))'] * loading)} : "memory");
}}
"""
    return name, text
