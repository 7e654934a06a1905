; Runs a kernel for XLA. Byte offsets are those of xla/ffi/api/c_api.h, as shipped in jaxlib:
;   CallFrame   8 extension, 16 api, 24 context, 56 and 72 arguments, 96 and 112 results
;   Buffer      16 dtype, 24 data, 32 rank, 40 dims
;   Api         32 major and 36 minor version, 48 Error_Create, 64 Error_Destroy,
;               136 ThreadPool_Schedule, 144 ThreadPool_NumThreads
;
; The caller and its helpers claim blocks of rows from one counter. The caller waits for finished
; blocks and never for helpers, which may still be queued behind other callers. A late helper
; finds no block left, so it touches nothing but the job, which is reference-counted on the heap.

; references, next block, blocks done, blocks, blocks per claim, rows, lanes, scratch bytes,
; prepare, block, then the data of each argument and result
%Job = type { i64, i64, i64, i64, i64, i64, i64, i64, ptr, ptr, [0 x ptr] }
%Call = type { i64, ptr, ptr, ptr, ptr }

@no_memory = private constant [36 x i8] c"kinegrad: out of memory in a kernel\00"
@heap_is_primed = internal global i8 0

declare ptr @malloc(i64)
declare void @free(ptr)
declare i32 @sched_yield()
declare i32 @madvise(ptr, i64, i32)

define internal ptr @follow(ptr %base, i64 %at) #0 {
  %field = getelementptr i8, ptr %base, i64 %at
  %value = load ptr, ptr %field
  ret ptr %value
}

; glibc returns freed memory to the system, and takes page faults to use it again, unless it has
; freed a block as large before. The largest that counts is 32 MiB. No page of this one is touched.
define internal void @prime_heap() #0 {
  %primed = load atomic i8, ptr @heap_is_primed monotonic, align 1
  %done = trunc i8 %primed to i1
  br i1 %done, label %end, label %prime
prime:
  store atomic i8 1, ptr @heap_is_primed monotonic, align 1
  %block = call ptr @malloc(i64 33030144)
  call void @free(ptr %block)
  br label %end
end:
  ret void
}

; Asks for huge pages of 2 MiB, if this memory spans two. One takes one page fault in place of 512.
define internal void @advise(ptr %memory, i64 %bytes) #0 {
  %large = icmp uge i64 %bytes, 4194304
  br i1 %large, label %ask, label %end
ask:
  %beyond = getelementptr i8, ptr %memory, i64 2097151
  %start = call ptr @llvm.ptrmask.p0.i64(ptr %beyond, i64 -2097152)
  %from = ptrtoint ptr %start to i64
  %base = ptrtoint ptr %memory to i64
  %to = add i64 %base, %bytes
  %rest = sub i64 %to, %from
  %length = and i64 %rest, -2097152
  ; 14 is MADV_HUGEPAGE.
  %ignored = call i32 @madvise(ptr %start, i64 %length, i32 14)
  br label %end
end:
  ret void
}

define internal void @advise_results(ptr %buffers, i64 %count) #0 {
entry:
  br label %test
test:
  %k = phi i64 [0, %entry], [%k.next, %measured]
  %more = icmp slt i64 %k, %count
  br i1 %more, label %next, label %end
next:
  %at = mul i64 %k, 8
  %buffer = call ptr @follow(ptr %buffers, i64 %at)
  %dtype.field = getelementptr i8, ptr %buffer, i64 16
  %dtype = load i32, ptr %dtype.field
  ; 12 is XLA_FFI_DataType_F64. Every result has elements of at least 4 bytes.
  %double = icmp eq i32 %dtype, 12
  %width = select i1 %double, i64 8, i64 4
  %rank.field = getelementptr i8, ptr %buffer, i64 32
  %rank = load i64, ptr %rank.field
  %dims = call ptr @follow(ptr %buffer, i64 40)
  br label %measure
measure:
  %axis = phi i64 [0, %next], [%axis.next, %multiply]
  %bytes = phi i64 [%width, %next], [%product, %multiply]
  %further = icmp slt i64 %axis, %rank
  br i1 %further, label %multiply, label %measured
multiply:
  %dim = getelementptr i64, ptr %dims, i64 %axis
  %length = load i64, ptr %dim
  %product = mul i64 %bytes, %length
  %axis.next = add i64 %axis, 1
  br label %measure
measured:
  %data = call ptr @follow(ptr %buffer, i64 24)
  call void @advise(ptr %data, i64 %bytes)
  %k.next = add i64 %k, 1
  br label %test
end:
  ret void
}

define internal void @release(ptr %job) #0 {
  %before = atomicrmw sub ptr %job, i64 1 acq_rel
  %last = icmp eq i64 %before, 1
  br i1 %last, label %discard, label %end
discard:
  call void @free(ptr %job)
  br label %end
end:
  ret void
}

; Runs blocks until none is left. False if there was no memory for scratch.
define internal i1 @work(ptr %job) #0 {
entry:
  %fields = load %Job, ptr %job
  %blocks = extractvalue %Job %fields, 3
  %grain = extractvalue %Job %fields, 4
  %rows = extractvalue %Job %fields, 5
  %lanes = extractvalue %Job %fields, 6
  %bytes = extractvalue %Job %fields, 7
  %prepare = extractvalue %Job %fields, 8
  %block = extractvalue %Job %fields, 9
  %next = getelementptr %Job, ptr %job, i64 0, i32 1
  %done = getelementptr %Job, ptr %job, i64 0, i32 2
  %io = getelementptr %Job, ptr %job, i64 0, i32 10
  %padded = add i64 %bytes, 64
  %memory = call ptr @malloc(i64 %padded)
  %failed = icmp eq ptr %memory, null
  br i1 %failed, label %fail, label %align
align:
  call void @advise(ptr %memory, i64 %bytes)
  %beyond = getelementptr i8, ptr %memory, i64 63
  %scratch = call ptr @llvm.ptrmask.p0.i64(ptr %beyond, i64 -64)
  br label %claim
claim:
  %prepared = phi i1 [false, %align], [true, %report]
  %start = atomicrmw add ptr %next, i64 %grain monotonic
  %wanted = add i64 %start, %grain
  %stop = call i64 @llvm.smin.i64(i64 %wanted, i64 %blocks)
  %any = icmp slt i64 %start, %blocks
  br i1 %any, label %claimed, label %end
claimed:
  br i1 %prepared, label %each, label %once
once:
  call void %prepare(ptr %scratch, ptr %io, i64 0, i64 0)
  br label %each
each:
  %b = phi i64 [%start, %claimed], [%start, %once], [%b.next, %each]
  %first = mul i64 %b, %lanes
  %left = sub i64 %rows, %first
  %count = call i64 @llvm.smin.i64(i64 %left, i64 %lanes)
  call void %block(ptr %scratch, ptr %io, i64 %first, i64 %count)
  %b.next = add i64 %b, 1
  %more = icmp slt i64 %b.next, %stop
  br i1 %more, label %each, label %report
report:
  %finished = sub i64 %stop, %start
  %ignored = atomicrmw add ptr %done, i64 %finished release
  br label %claim
end:
  call void @free(ptr %memory)
  ret i1 true
fail:
  ret i1 false
}

define internal void @help(ptr %job) #0 {
  %ignored = call i1 @work(ptr %job)
  call void @release(ptr %job)
  ret void
}

; Calls the API function at this offset on three pointers. Gives its error, or null.
define internal ptr @ask(ptr %frame, i64 %at, i64 %size, ptr %a, ptr %b, ptr %c) #0 {
  %args = alloca %Call
  %with.size = insertvalue %Call zeroinitializer, i64 %size, 0
  %with.a = insertvalue %Call %with.size, ptr %a, 2
  %with.b = insertvalue %Call %with.a, ptr %b, 3
  %with.c = insertvalue %Call %with.b, ptr %c, 4
  store %Call %with.c, ptr %args
  %api = call ptr @follow(ptr %frame, i64 16)
  %function = call ptr @follow(ptr %api, i64 %at)
  %error = call ptr %function(ptr %args)
  ret ptr %error
}

; Schedules up to %most helpers, one for each other thread of XLA's pool, if it has one.
define internal void @recruit(ptr %frame, ptr %job, i64 %most) #0 {
entry:
  %threads = alloca i64
  %context = call ptr @follow(ptr %frame, i64 24)
  %unknown = call ptr @ask(ptr %frame, i64 144, i64 32, ptr %context, ptr %threads, ptr null)
  %known = icmp eq ptr %unknown, null
  br i1 %known, label %count, label %refused
count:
  %pool = load i64, ptr %threads
  %others = sub i64 %pool, 1
  %helpers = call i64 @llvm.smin.i64(i64 %others, i64 %most)
  br label %test
test:
  %k = phi i64 [0, %count], [%k.next, %schedule]
  %more = icmp slt i64 %k, %helpers
  br i1 %more, label %schedule, label %end
schedule:
  %k.next = add i64 %k, 1
  %held = atomicrmw add ptr %job, i64 1 monotonic
  %failure = call ptr @ask(ptr %frame, i64 136, i64 40, ptr %context, ptr @help, ptr %job)
  %scheduled = icmp eq ptr %failure, null
  br i1 %scheduled, label %test, label %undo
undo:
  call void @release(ptr %job)
  br label %refused
refused:
  %error = phi ptr [%unknown, %entry], [%failure, %undo]
  %ignored = call ptr @ask(ptr %frame, i64 64, i64 24, ptr %error, ptr null, ptr null)
  br label %end
end:
  ret void
}

define internal void @collect(ptr %table, ptr %buffers, i64 %count) #0 {
entry:
  br label %test
test:
  %k = phi i64 [0, %entry], [%k.next, %copy]
  %more = icmp slt i64 %k, %count
  br i1 %more, label %copy, label %end
copy:
  %at = mul i64 %k, 8
  %buffer = call ptr @follow(ptr %buffers, i64 %at)
  %data = call ptr @follow(ptr %buffer, i64 24)
  %place = getelementptr ptr, ptr %table, i64 %k
  store ptr %data, ptr %place
  %k.next = add i64 %k, 1
  br label %test
end:
  ret void
}

; %grain is the number of blocks in one claim, and %share the number that is worth a thread.
define ptr @kinegrad_run(ptr %frame, ptr %prepare, ptr %block, i64 %bytes, i64 %lanes,
                         i64 %grain, i64 %share) #0 {
entry:
  %extension = call ptr @follow(ptr %frame, i64 8)
  %asked = icmp ne ptr %extension, null
  br i1 %asked, label %describe, label %measure
describe:
  %metadata = call ptr @follow(ptr %extension, i64 24)
  %version = getelementptr i8, ptr %metadata, i64 24
  store <2 x i32> <i32 0, i32 3>, ptr %version, align 4
  ret ptr null
measure:
  call void @prime_heap()
  %arguments.field = getelementptr i8, ptr %frame, i64 56
  %arguments = load i64, ptr %arguments.field
  %results.field = getelementptr i8, ptr %frame, i64 96
  %results = load i64, ptr %results.field
  %argument.list = call ptr @follow(ptr %frame, i64 72)
  %result.list = call ptr @follow(ptr %frame, i64 112)
  %batched = icmp sgt i64 %lanes, 1
  br i1 %batched, label %batch, label %allocate
batch:
  %result = load ptr, ptr %result.list
  %dims = call ptr @follow(ptr %result, i64 40)
  %length = load i64, ptr %dims
  call void @advise_results(ptr %result.list, i64 %results)
  br label %allocate
allocate:
  %rows = phi i64 [1, %measure], [%length, %batch]
  %last = sub i64 %rows, 1
  %full = sdiv i64 %last, %lanes
  %blocks = add i64 %full, 1
  %pointers = add i64 %arguments, %results
  %job.end = getelementptr %Job, ptr null, i64 0, i32 10, i64 %pointers
  %job.bytes = ptrtoint ptr %job.end to i64
  %job = call ptr @malloc(i64 %job.bytes)
  %failed = icmp eq ptr %job, null
  br i1 %failed, label %fail, label %fill
fill:
  %j0 = insertvalue %Job zeroinitializer, i64 1, 0
  %j3 = insertvalue %Job %j0, i64 %blocks, 3
  %j4 = insertvalue %Job %j3, i64 %grain, 4
  %j5 = insertvalue %Job %j4, i64 %rows, 5
  %j6 = insertvalue %Job %j5, i64 %lanes, 6
  %j7 = insertvalue %Job %j6, i64 %bytes, 7
  %j8 = insertvalue %Job %j7, ptr %prepare, 8
  %j9 = insertvalue %Job %j8, ptr %block, 9
  store %Job %j9, ptr %job
  %io = getelementptr %Job, ptr %job, i64 0, i32 10
  call void @collect(ptr %io, ptr %argument.list, i64 %arguments)
  %io.results = getelementptr ptr, ptr %io, i64 %arguments
  call void @collect(ptr %io.results, ptr %result.list, i64 %results)
  %shares = sdiv i64 %blocks, %share
  %helpers = sub i64 %shares, 1
  %large = icmp sgt i64 %helpers, 0
  br i1 %large, label %spread, label %run
spread:
  call void @recruit(ptr %frame, ptr %job, i64 %helpers)
  br label %run
run:
  %worked = call i1 @work(ptr %job)
  %done = getelementptr %Job, ptr %job, i64 0, i32 2
  br i1 %worked, label %wait, label %cancel
cancel:
  ; Take all unclaimed blocks, so that no helper starts one after the buffers have gone.
  %next = getelementptr %Job, ptr %job, i64 0, i32 1
  %taken = atomicrmw add ptr %next, i64 %blocks monotonic
  %started = call i64 @llvm.smin.i64(i64 %taken, i64 %blocks)
  br label %wait
wait:
  %expected = phi i64 [%blocks, %run], [%started, %cancel], [%expected, %yield]
  %finished = load atomic i64, ptr %done acquire, align 8
  %pending = icmp slt i64 %finished, %expected
  br i1 %pending, label %yield, label %end
yield:
  %ignored = call i32 @sched_yield()
  br label %wait
end:
  call void @release(ptr %job)
  br i1 %worked, label %succeed, label %fail
succeed:
  ret ptr null
fail:
  ; 8 is XLA_FFI_Error_Code_RESOURCE_EXHAUSTED.
  %error = call ptr @ask(ptr %frame, i64 48, i64 28, ptr @no_memory, ptr inttoptr (i64 8 to ptr),
                         ptr null)
  ret ptr %error
}
