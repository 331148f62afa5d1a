"""The CPU, whose source is LLVM IR. A work group is one thread."""

import llvmlite.binding as binding

from tilework import runtime

SOURCE = """
define void @add(ptr %place, ptr %x, ptr %y, ptr %out, i32 %n) {
  %i = load i64, ptr %place
  %count = sext i32 %n to i64
  %inside = icmp slt i64 %i, %count
  br i1 %inside, label %work, label %done
work:
  %x.at = getelementptr float, ptr %x, i64 %i
  %y.at = getelementptr float, ptr %y, i64 %i
  %out.at = getelementptr float, ptr %out, i64 %i
  %a = load float, ptr %x.at
  %b = load float, ptr %y.at
  %sum = fadd float %a, %b
  store float %sum, ptr %out.at
  br label %done
done:
  ret void
}

define void @scale(ptr %place, ptr %x, float %factor, i64 %n) {
  %i = load i64, ptr %place
  %inside = icmp slt i64 %i, %n
  br i1 %inside, label %work, label %done
work:
  %at = getelementptr float, ptr %x, i64 %i
  %old = load float, ptr %at
  %new = fmul float %old, %factor
  store float %new, ptr %at
  br label %done
done:
  ret void
}

define void @place(ptr %place, ptr %out) {
  %all = load [6 x i64], ptr %place
  %x = extractvalue [6 x i64] %all, 0
  %y = extractvalue [6 x i64] %all, 1
  %z = extractvalue [6 x i64] %all, 2
  %width = extractvalue [6 x i64] %all, 3
  %height = extractvalue [6 x i64] %all, 4
  %plane = mul i64 %z, %height
  %row = add i64 %plane, %y
  %start = mul i64 %row, %width
  %i = add i64 %start, %x
  %tens = mul i64 %y, 10
  %hundreds = mul i64 %z, 100
  %part = add i64 %x, %tens
  %wide = add i64 %part, %hundreds
  %value = trunc i64 %wide to i32
  %at = getelementptr i32, ptr %out, i64 %i
  store i32 %value, ptr %at
  ret void
}
"""
BROKEN_SOURCE = """
define void @broken(ptr %place, ptr %x) {
  store float %undefined_name, ptr %x
  ret void
}
"""
CALLER = """
declare float @doubled(float)

define void @twice(ptr %place, ptr %x) {
  %i = load i64, ptr %place
  %at = getelementptr float, ptr %x, i64 %i
  %old = load float, ptr %at
  %new = call float @doubled(float %old)
  store float %new, ptr %at
  ret void
}
"""
CALLEE = """
define float @doubled(float %x) {
  %sum = fadd float %x, %x
  ret float %sum
}
"""


def device():
    return runtime.device("cpu")


def il():
    return binding.parse_assembly(SOURCE).as_bitcode()
