"""The machine code that calls a program's kernels, on one thread or on several.

A task is a list of calls, each a function, its arguments and its first step, and ends with a null.
A stage has one task for each thread, and begins when the stage before it is finished. The calling
thread submits the stages and works on them, as do the worker threads. Any thread may take any task,
so a worker that is asleep or preempted is not waited for.
"""

import ctypes
import functools
import sys
from typing import NamedTuple

from llvmlite import binding

from rl_training.compiler.targets.llvm.builder import PREFIX
from rl_training.compiler.targets.llvm.loading import address
from rl_training.compiler.targets.target import Target, host_target

# The task queue is a table of counters, one to a row of 16 int64. Stages count on over all runs.
ROW = 16
FINISHED, OPENED, FIRST, TASKS, POLL_LIMIT, THREADS, CLAIMED = range(7)  # CLAIMED: one per thread
SPINS = 2_000  # polls, a few microseconds' worth, before a thread yields its core

# Denormal numbers, which Adam's moments decay into, are many times slower on x86. They become 0.
_X86_ENTER = """
  %control = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %control)
  %found = load i32, ptr %control
  %flushing = or i32 %found, 32832
  store i32 %flushing, ptr %control
  call void @llvm.x86.sse.ldmxcsr(ptr %control)
"""
_X86_LEAVE = """
  store i32 %found, ptr %control
  call void @llvm.x86.sse.ldmxcsr(ptr %control)
"""
# On Arm too, since the polynomials for functions such as log expect none.
_ARM_ENTER = """
  %found = call i64 @llvm.aarch64.get.fpcr()
  %flushing = or i64 %found, 16777216
  call void @llvm.aarch64.set.fpcr(i64 %flushing)
"""
_ARM_LEAVE = "call void @llvm.aarch64.set.fpcr(i64 %found)"


def _source(target: Target) -> str:
    enter, leave = (_X86_ENTER, _X86_LEAVE) if target.x86 else ("", "")
    if target.neon:
        enter, leave = _ARM_ENTER, _ARM_LEAVE
    names = {"finished": FINISHED, "opened": OPENED, "first": FIRST, "tasks": TASKS}
    names |= {"poll_limit": POLL_LIMIT, "threads": THREADS, "claimed": CLAIMED}
    rows = "\n".join(
        f"%{name}.at = getelementptr i64, ptr %queue, i64 {row * ROW}"
        for name, row in names.items()
    )
    return f"""
declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)
declare i64 @llvm.aarch64.get.fpcr()
declare void @llvm.aarch64.set.fpcr(i64)
declare i32 @rl_training_yield()

define i64 {PREFIX}run(ptr %task) nounwind {{
entry:
  {enter}
  br label %next
next:
  %call = phi ptr [%task, %entry], [%following, %perform]
  %function = load ptr, ptr %call
  %ended = icmp eq ptr %function, null
  br i1 %ended, label %done, label %perform
perform:
  %arguments.at = getelementptr i64, ptr %call, i64 1
  %first.at = getelementptr i64, ptr %call, i64 2
  %following = getelementptr i64, ptr %call, i64 3
  %arguments = load ptr, ptr %arguments.at
  %first = load i64, ptr %first.at
  call void %function(ptr %arguments, i64 %first)
  br label %next
done:
  {leave}
  ret i64 0
}}

define i64 {PREFIX}submit(ptr %queue, ptr %tasks, i64 %stages) nounwind {{
  {rows}
  %opened = load atomic i64, ptr %opened.at acquire, align 8
  store i64 %opened, ptr %first.at
  store ptr %tasks, ptr %tasks.at
  atomicrmw add ptr %opened.at, i64 %stages acq_rel
  call void {PREFIX}serve(ptr %queue, i64 0)
  ret i64 0
}}

define void {PREFIX}serve(ptr %queue, i64 %worker) nounwind {{
entry:
  {rows}
  %threads = load i64, ptr %threads.at
  %submitting = icmp eq i64 %worker, 0
  br label %poll
poll:
  %polls = phi i64 [0, %entry], [0, %perform], [%more, %wait], [%more, %yield]
  %poll_limit = load atomic i64, ptr %poll_limit.at monotonic, align 8
  %polling = icmp ult i64 %polls, %poll_limit
  %staying = or i1 %submitting, %polling
  br i1 %staying, label %stage, label %done
stage:
  %finished = load atomic i64, ptr %finished.at acquire, align 8
  %current = udiv i64 %finished, %threads
  %opened = load atomic i64, ptr %opened.at acquire, align 8
  %open = icmp ult i64 %current, %opened
  br i1 %open, label %search, label %idle
idle:
  br i1 %submitting, label %done, label %wait
search:  ; its own task first: that one's data is in its cache
  %turn = phi i64 [0, %stage], [%next.turn, %taken]
  %ahead = add i64 %worker, %turn
  %share = urem i64 %ahead, %threads
  %row = mul i64 %share, {ROW}
  %claim.at = getelementptr i64, ptr %claimed.at, i64 %row
  %claimed = load atomic i64, ptr %claim.at acquire, align 8
  %available = icmp eq i64 %claimed, %current
  br i1 %available, label %claim, label %taken
claim:
  %after = add i64 %current, 1
  %outcome = cmpxchg ptr %claim.at, i64 %current, i64 %after acq_rel acquire
  %won = extractvalue {{i64, i1}} %outcome, 1
  br i1 %won, label %perform, label %taken
taken:
  %next.turn = add i64 %turn, 1
  %searched = icmp eq i64 %next.turn, %threads
  br i1 %searched, label %wait, label %search
perform:
  %first = load i64, ptr %first.at
  %tasks = load ptr, ptr %tasks.at
  %within = sub i64 %current, %first
  %before = mul i64 %within, %threads
  %number = add i64 %before, %share
  %task.at = getelementptr ptr, ptr %tasks, i64 %number
  %task = load ptr, ptr %task.at
  call i64 {PREFIX}run(ptr %task)
  atomicrmw add ptr %finished.at, i64 1 acq_rel
  br label %poll
wait:
  %more = add i64 %polls, 1
  %spinning = icmp ult i64 %more, {SPINS}
  br i1 %spinning, label %poll, label %yield
yield:
  call i32 @rl_training_yield()
  br label %poll
done:
  ret void
}}
"""


class Runner(NamedTuple):
    """The addresses of its functions."""

    run: int  # it takes a task
    submit: int  # a queue, the tasks, and the number of stages
    serve: int  # a queue, and the worker's number


@functools.cache
def runner() -> Runner:
    if sys.platform == "win32":
        yield_core = ctypes.windll.kernel32.SwitchToThread
    else:
        yield_core = ctypes.CDLL(None).sched_yield
    binding.add_symbol("rl_training_yield", ctypes.cast(yield_core, ctypes.c_void_p).value)
    source = _source(host_target())
    return Runner(*(address(source, name, host_target()) for name in Runner._fields))
