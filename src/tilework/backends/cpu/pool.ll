; The thread pool. pool.py adds the system's primitives and @relax, and compiles this for the processor at hand.
;
; The caller is worker 0. For each step it gives every worker a range of programs. A worker takes programs from the
; front of its own range, then from the back of the others', so nobody waits for a worker that has not started.
; A step's description is read only after a claim. The step cannot end while that claim is unfinished, so a worker
; that arrives late can never mix two steps up.

; Fields that different threads write are 128 bytes apart, because processors fetch cache lines in pairs.
%Pool = type {
  i64,  ; 0: 1 while a caller owns the pool
  [15 x i64],
  ptr,  ; 2: the step's kernel
  ptr,  ; 3: its words
  ptr,  ; 4: the run
  i64,  ; 5: how many workers take part
  i64,  ; 6: the step's number
  [11 x i64],
  i64,  ; 8: how many programs are unfinished
  [15 x i64],
  [0 x %Worker]
}
%Worker = type {
  i64,  ; 0: the unclaimed programs, the first in the low half and the end in the high half
  i32,  ; 1: 1 while asleep
  ptr,  ; 2: the pool
  i64,  ; 3: this worker's number
  i64,  ; 4: for how many nanoseconds it spins between runs
  [11 x i64],
  i64,  ; 6: its thread's id, for a sampler
  [15 x i64]
}
%Run = type {
  i64,  ; 0: the status: 1 if a check failed
  i64,  ; 1: and that check's detail
  ptr,  ; 2: for each step, its kernel and the offset of its words
  i64,  ; 3: the number of steps
  ptr,  ; 4: scratch
  i64,  ; 5: its bytes for each worker
  i64,  ; 6: the most workers to use
  ptr,  ; 7: null, or for each step its start, its end and how many workers shared it
  ptr   ; 8: null, or for each worker and step the start and end of that worker's part
}

; Claim part of a worker's range, and run it. Large parts go first, to keep both the claims and the last wait short.
define internal i1 @take(ptr %pool, i64 %me, i64 %owner) {
entry:
  %range.at = getelementptr %Pool, ptr %pool, i64 0, i32 10, i64 %owner, i32 0
  %own = icmp eq i64 %me, %owner
  br label %look
look:
  %range = load atomic i64, ptr %range.at monotonic, align 8
  %first = and i64 %range, 4294967295
  %end = lshr i64 %range, 32
  %left = sub i64 %end, %first
  %empty = icmp eq i64 %left, 0
  br i1 %empty, label %nothing, label %claim
claim:
  %rounded = add i64 %left, 3
  %count = lshr i64 %rounded, 2
  %from.front = add i64 %range, %count
  %count.high = shl i64 %count, 32
  %from.back = sub i64 %range, %count.high
  %rest = select i1 %own, i64 %from.front, i64 %from.back
  %swap = cmpxchg ptr %range.at, i64 %range, i64 %rest acq_rel monotonic
  %won = extractvalue { i64, i1 } %swap, 1
  br i1 %won, label %work, label %look
work:
  %back = sub i64 %end, %count
  %begin = select i1 %own, i64 %first, i64 %back
  %stop = add i64 %begin, %count
  %kernel.at = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %kernel = load ptr, ptr %kernel.at
  %words.at = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %words = load ptr, ptr %words.at
  %run.at = getelementptr %Pool, ptr %pool, i64 0, i32 4
  %run = load ptr, ptr %run.at
  %step.at = getelementptr %Pool, ptr %pool, i64 0, i32 6
  %step = load i64, ptr %step.at
  call void @work(ptr %run, i64 %step, i64 %me, ptr %kernel, ptr %words, i64 %begin, i64 %stop)
  %unfinished.at = getelementptr %Pool, ptr %pool, i64 0, i32 8
  atomicrmw sub ptr %unfinished.at, i64 %count release
  ret i1 true
nothing:
  ret i1 false
}

; Run some programs of a step. Nodes share kernels, so it is the span that tells which node a sample belongs to.
define internal void @work(ptr %run, i64 %step, i64 %worker, ptr %kernel, ptr %words, i64 %begin, i64 %stop) {
entry:
  %all.at = getelementptr %Run, ptr %run, i64 0, i32 4
  %all = load ptr, ptr %all.at
  %size.at = getelementptr %Run, ptr %run, i64 0, i32 5
  %size = load i64, ptr %size.at
  %offset = mul i64 %size, %worker
  %scratch = getelementptr i8, ptr %all, i64 %offset
  %spans.at = getelementptr %Run, ptr %run, i64 0, i32 8
  %spans = load ptr, ptr %spans.at
  %unwatched = icmp eq ptr %spans, null
  br i1 %unwatched, label %plain, label %watched
plain:
  call void %kernel(ptr %words, i64 %begin, i64 %stop, ptr %scratch, ptr %run)
  ret void
watched:
  %count.at = getelementptr %Run, ptr %run, i64 0, i32 3
  %count = load i64, ptr %count.at
  %row = mul i64 %count, %worker
  %cell = add i64 %row, %step
  %start.at = getelementptr [2 x i64], ptr %spans, i64 %cell, i64 0
  %start = load i64, ptr %start.at
  %fresh = icmp eq i64 %start, 0
  br i1 %fresh, label %open, label %go
open:
  %opened = call i64 @nanoseconds()
  store i64 %opened, ptr %start.at
  br label %go
go:
  call void %kernel(ptr %words, i64 %begin, i64 %stop, ptr %scratch, ptr %run)
  %closed = call i64 @nanoseconds()
  %end.at = getelementptr [2 x i64], ptr %spans, i64 %cell, i64 1
  store i64 %closed, ptr %end.at
  ret void
}

; Empty this worker's own range, then each of the others in turn.
define internal void @drain(ptr %pool, i64 %me) {
entry:
  %workers.at = getelementptr %Pool, ptr %pool, i64 0, i32 5
  br label %look
look:
  %distance = phi i64 [0, %entry], [%following, %try]
  %workers = load atomic i64, ptr %workers.at monotonic, align 8
  %highest = call i64 @llvm.umax.i64(i64 %me, i64 %distance)
  %invited = icmp ult i64 %highest, %workers
  br i1 %invited, label %try, label %done
try:
  %sum = add i64 %me, %distance
  %owner = urem i64 %sum, %workers
  %took = call i1 @take(ptr %pool, i64 %me, i64 %owner)
  %further = add i64 %distance, 1
  %following = select i1 %took, i64 %distance, i64 %further
  br label %look
done:
  ret void
}

; A worker's life: spin for work, and sleep after half a millisecond without any, or sooner between runs.
define ptr @serve(ptr %worker) {
entry:
  %asleep.at = getelementptr %Worker, ptr %worker, i64 0, i32 1
  %pool.at = getelementptr %Worker, ptr %worker, i64 0, i32 2
  %pool = load ptr, ptr %pool.at
  %me.at = getelementptr %Worker, ptr %worker, i64 0, i32 3
  %me = load i64, ptr %me.at
  %patience.at = getelementptr %Worker, ptr %worker, i64 0, i32 4
  %patience = load i64, ptr %patience.at
  %id = call i64 @thread_id()
  %id.at = getelementptr %Worker, ptr %worker, i64 0, i32 6
  store atomic i64 %id, ptr %id.at release, align 8
  br label %idle
idle:
  %since = call i64 @nanoseconds()
  br label %look
look:
  %wanted = call i1 @has_work(ptr %worker)
  br i1 %wanted, label %work, label %spin
work:
  call void @drain(ptr %pool, i64 %me)
  br label %idle
spin:
  call void @relax()
  %now = call i64 @nanoseconds()
  %waited = sub i64 %now, %since
  %impatient = icmp sgt i64 %waited, %patience
  br i1 %impatient, label %consider, label %look
consider:
  %owned = load atomic i64, ptr %pool monotonic, align 8
  %between.runs = icmp eq i64 %owned, 0
  %long = icmp sgt i64 %waited, 500000
  %tired = or i1 %between.runs, %long
  br i1 %tired, label %announce, label %look
announce:
  store atomic i32 1, ptr %asleep.at seq_cst, align 4
  %just.in.time = call i1 @has_work(ptr %worker)
  br i1 %just.in.time, label %rise, label %sleep
sleep:
  call void @sleep_on(ptr %asleep.at)
  br label %rise
rise:
  store atomic i32 0, ptr %asleep.at seq_cst, align 4
  br label %idle
}

define internal i1 @has_work(ptr %worker) {
  %range = load atomic i64, ptr %worker seq_cst, align 8
  %first = and i64 %range, 4294967295
  %end = lshr i64 %range, 32
  %any = icmp ne i64 %first, %end
  ret i1 %any
}

; Run one step's programs on this many workers.
define internal void @share(ptr %pool, ptr %run, i64 %step, ptr %kernel, ptr %words, i64 %programs, i64 %workers) {
entry:
  %kernel.at = getelementptr %Pool, ptr %pool, i64 0, i32 2
  store ptr %kernel, ptr %kernel.at
  %words.at = getelementptr %Pool, ptr %pool, i64 0, i32 3
  store ptr %words, ptr %words.at
  %run.at = getelementptr %Pool, ptr %pool, i64 0, i32 4
  store ptr %run, ptr %run.at
  %workers.at = getelementptr %Pool, ptr %pool, i64 0, i32 5
  store atomic i64 %workers, ptr %workers.at monotonic, align 8
  %step.at = getelementptr %Pool, ptr %pool, i64 0, i32 6
  store i64 %step, ptr %step.at
  %unfinished.at = getelementptr %Pool, ptr %pool, i64 0, i32 8
  store atomic i64 %programs, ptr %unfinished.at monotonic, align 8
  br label %hand.out
hand.out:
  %above = phi i64 [%workers, %entry], [%number, %handed]
  %end = phi i64 [%programs, %entry], [%first, %handed]
  %number = sub i64 %above, 1
  %scaled = mul i64 %programs, %number
  %first = udiv i64 %scaled, %workers
  %end.high = shl i64 %end, 32
  %range = or i64 %end.high, %first
  %worker = getelementptr %Pool, ptr %pool, i64 0, i32 10, i64 %number
  store atomic i64 %range, ptr %worker seq_cst, align 8
  %asleep.at = getelementptr %Worker, ptr %worker, i64 0, i32 1
  %asleep = load atomic i32, ptr %asleep.at seq_cst, align 4
  %awake = icmp eq i32 %asleep, 0
  br i1 %awake, label %handed, label %rouse
rouse:
  store atomic i32 0, ptr %asleep.at seq_cst, align 4
  call void @wake(ptr %asleep.at)
  br label %handed
handed:
  %last = icmp eq i64 %number, 0
  br i1 %last, label %work, label %hand.out
work:
  call void @drain(ptr %pool, i64 0)
  br label %wait
wait:
  %spins = phi i64 [0, %work], [%more.spins, %spin], [0, %give.way]
  %unfinished = load atomic i64, ptr %unfinished.at acquire, align 8
  %finished = icmp eq i64 %unfinished, 0
  br i1 %finished, label %done, label %spin
spin:
  call void @relax()
  %more.spins = add i64 %spins, 1
  %long = icmp ugt i64 %spins, 2000
  br i1 %long, label %give.way, label %wait
give.way:  ; the worker that we wait for may need this very core
  call void @yield()
  br label %wait
done:
  ret void
}

; Run steps from %first on, and return the number of the next. It returns early after a failed check, and after about
; 50 ms so that Python can see a signal. A caller that finds the pool busy works alone.
define i64 @run_steps(ptr %pool, ptr %run, ptr %all.words, i64 %first) {
entry:
  %steps.at = getelementptr %Run, ptr %run, i64 0, i32 2
  %steps = load ptr, ptr %steps.at
  %count.at = getelementptr %Run, ptr %run, i64 0, i32 3
  %count = load i64, ptr %count.at
  %cap.at = getelementptr %Run, ptr %run, i64 0, i32 6
  %cap = load i64, ptr %cap.at
  %times.at = getelementptr %Run, ptr %run, i64 0, i32 7
  %times = load ptr, ptr %times.at
  %start = call i64 @nanoseconds()
  %wants.help = icmp ugt i64 %cap, 1
  br i1 %wants.help, label %acquire, label %ready
acquire:
  %swap = cmpxchg ptr %pool, i64 0, i64 1 acquire monotonic
  %won = extractvalue { i64, i1 } %swap, 1
  br label %ready
ready:
  %owner = phi i1 [false, %entry], [%won, %acquire]
  %available = select i1 %owner, i64 %cap, i64 1
  br label %next
next:
  %step = phi i64 [%first, %ready], [%following, %noted]
  %began = phi i64 [%start, %ready], [%now, %noted]
  %kernel.at = getelementptr { ptr, i64 }, ptr %steps, i64 %step, i32 0
  %kernel = load ptr, ptr %kernel.at
  %offset.at = getelementptr { ptr, i64 }, ptr %steps, i64 %step, i32 1
  %offset = load i64, ptr %offset.at
  %words = getelementptr i64, ptr %all.words, i64 %offset
  %grid = load <3 x i64>, ptr %words, align 8
  %programs = call i64 @llvm.vector.reduce.mul.v3i64(<3 x i64> %grid)
  %cost.at = getelementptr i64, ptr %words, i64 3
  %cost = load i64, ptr %cost.at
  %worth = lshr i64 %cost, 12  ; a worker is worth calling for 4096 cycles
  %useful = call i64 @llvm.umin.i64(i64 %worth, i64 %programs)
  %workers = call i64 @llvm.umin.i64(i64 %useful, i64 %available)
  %together = icmp ugt i64 %workers, 1
  br i1 %together, label %shared, label %unshared
shared:
  call void @share(ptr %pool, ptr %run, i64 %step, ptr %kernel, ptr %words, i64 %programs, i64 %workers)
  br label %stepped
unshared:
  %any = icmp ne i64 %programs, 0
  br i1 %any, label %alone, label %stepped
alone:
  call void @work(ptr %run, i64 %step, i64 0, ptr %kernel, ptr %words, i64 0, i64 %programs)
  br label %stepped
stepped:
  %now = call i64 @nanoseconds()
  %untimed = icmp eq ptr %times, null
  br i1 %untimed, label %noted, label %note
note:
  %began.at = getelementptr [3 x i64], ptr %times, i64 %step, i64 0
  store i64 %began, ptr %began.at
  %now.at = getelementptr [3 x i64], ptr %times, i64 %step, i64 1
  store i64 %now, ptr %now.at
  %workers.at = getelementptr [3 x i64], ptr %times, i64 %step, i64 2
  store i64 %workers, ptr %workers.at
  br label %noted
noted:
  %following = add i64 %step, 1
  %status = load i64, ptr %run
  %failed = icmp ne i64 %status, 0
  %ended = icmp eq i64 %following, %count
  %spent = sub i64 %now, %start
  %overdue = icmp sgt i64 %spent, 50000000
  %over = or i1 %failed, %ended
  %stop = or i1 %over, %overdue
  br i1 %stop, label %leave, label %next
leave:
  br i1 %owner, label %release, label %done
release:
  store atomic i64 0, ptr %pool release, align 8
  br label %done
done:
  ret i64 %following
}
