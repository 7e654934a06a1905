; Runs a kernel or a program for XLA: it supplies the memory and the threads that threads.ll needs.
; Byte offsets are those of xla/ffi/api/c_api.h, as shipped in jaxlib:
;   CallFrame   8 extension, 16 api, 24 context, 56 and 72 arguments, 96 and 112 results
;   Buffer      16 dtype, 24 data, 32 rank, 40 dims
;   Api         32 major and 36 minor version, 48 Error_Create, 64 Error_Destroy,
;               136 ThreadPool_Schedule, 144 ThreadPool_NumThreads
;
; A call borrows a workspace from a list that only grows, to the most calls that have run at once.
; So it allocates nothing once a workspace is large enough, and a late helper still finds its crew.

; 0 the crew, 1 whether it is in use, 2 the next workspace, 3 XLA's call frame, 4 its memory, which
; begins with the table of arguments and results, 5 the size of that, 6 the memory after the table
%Workspace = type { %Crew, i64, ptr, ptr, ptr, i64, ptr }
%Call = type { i64, ptr, ptr, ptr, ptr }

@no_memory = private constant [36 x i8] c"kinegrad: out of memory in a kernel\00"
@workspaces = internal global ptr null

declare ptr @malloc(i64)
declare void @free(ptr)
declare i32 @madvise(ptr, i64, i32)

define internal ptr @follow(ptr %base, i64 %at) #0 {
  %field = getelementptr i8, ptr %base, i64 %at
  %value = load ptr, ptr %field
  ret ptr %value
}

; glibc returns freed memory to the system, and takes page faults to use it again, unless it has
; freed a block as large before. The largest that counts is 32 MiB. No page of this one is touched.
define internal void @prime_heap() #0 {
  %block = call ptr @malloc(i64 33030144)
  call void @free(ptr %block)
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

; Whether the API function succeeded that gave this error.
define internal i1 @succeeded(ptr %frame, ptr %error) #0 {
  %none = icmp eq ptr %error, null
  br i1 %none, label %end, label %discard
discard:
  %ignored = call ptr @ask(ptr %frame, i64 64, i64 24, ptr %error, ptr null, ptr null)
  br label %end
end:
  ret i1 %none
}

define internal i1 @wake(ptr %workspace) #0 {
  %frame.field = getelementptr %Workspace, ptr %workspace, i64 0, i32 3
  %frame = load ptr, ptr %frame.field
  %context = call ptr @follow(ptr %frame, i64 24)
  %error = call ptr @ask(ptr %frame, i64 136, i64 40, ptr %context, ptr @kinegrad_help,
                         ptr %workspace)
  %woken = call i1 @succeeded(ptr %frame, ptr %error)
  ret i1 %woken
}

; Up to %wanted helpers: one for each other thread of XLA's pool, if it has one.
define internal i64 @count_helpers(ptr %frame, i64 %wanted) #0 {
  %threads = alloca i64
  %any = icmp sgt i64 %wanted, 0
  br i1 %any, label %inquire, label %none
inquire:
  %context = call ptr @follow(ptr %frame, i64 24)
  %error = call ptr @ask(ptr %frame, i64 144, i64 32, ptr %context, ptr %threads, ptr null)
  %known = call i1 @succeeded(ptr %frame, ptr %error)
  br i1 %known, label %count, label %none
count:
  %pool = load i64, ptr %threads
  %others = call i64 @llvm.usub.sat.i64(i64 %pool, i64 1)
  %useful = call i64 @llvm.umin.i64(i64 %others, i64 %wanted)
  %helpers = call i64 @llvm.umin.i64(i64 %useful, i64 255)
  ret i64 %helpers
none:
  ret i64 0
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

; A workspace that no other call is using, or null if there is no memory for one.
define internal ptr @borrow() #0 {
entry:
  %head = load atomic ptr, ptr @workspaces acquire, align 8
  br label %test
test:
  %known = phi ptr [%head, %entry], [%next, %try]
  %exists = icmp ne ptr %known, null
  br i1 %exists, label %try, label %make
try:
  %next.field = getelementptr %Workspace, ptr %known, i64 0, i32 2
  %next = load ptr, ptr %next.field
  %use = getelementptr %Workspace, ptr %known, i64 0, i32 1
  %used = atomicrmw xchg ptr %use, i64 1 acquire
  %free = icmp eq i64 %used, 0
  br i1 %free, label %found, label %test
found:
  ret ptr %known
make:
  call void @prime_heap()
  %new = call ptr @malloc(i64 ptrtoint (ptr getelementptr (%Workspace, ptr null, i64 1) to i64))
  %failed = icmp eq ptr %new, null
  br i1 %failed, label %end, label %fill
fill:
  %with.wake = insertvalue %Workspace zeroinitializer, ptr @wake, 0, 6
  %in.use = insertvalue %Workspace %with.wake, i64 1, 1
  store %Workspace %in.use, ptr %new
  %link = getelementptr %Workspace, ptr %new, i64 0, i32 2
  br label %push
push:
  %first = load atomic ptr, ptr @workspaces acquire, align 8
  store ptr %first, ptr %link
  %exchange = cmpxchg ptr @workspaces, ptr %first, ptr %new release monotonic
  %pushed = extractvalue { ptr, i1 } %exchange, 1
  br i1 %pushed, label %end, label %push
end:
  ret ptr %new
}

; Whether a workspace has this much memory, after it has grown if that is needed.
define internal i1 @reserve(ptr %workspace, i64 %bytes) #0 {
  %memory.field = getelementptr %Workspace, ptr %workspace, i64 0, i32 4
  %size.field = getelementptr %Workspace, ptr %workspace, i64 0, i32 5
  %size = load i64, ptr %size.field
  %fits = icmp ule i64 %bytes, %size
  br i1 %fits, label %succeed, label %grow
grow:
  %old = load ptr, ptr %memory.field
  call void @free(ptr %old)
  %new = call ptr @malloc(i64 %bytes)
  store ptr %new, ptr %memory.field
  %failed = icmp eq ptr %new, null
  %got = select i1 %failed, i64 0, i64 %bytes
  store i64 %got, ptr %size.field
  br i1 %failed, label %fail, label %advise
advise:
  call void @advise(ptr %new, i64 %bytes)
  br label %succeed
succeed:
  ret i1 true
fail:
  ret i1 false
}

; Gives a workspace back. It keeps its memory, unless that is over 64 MiB.
define internal void @close(ptr %workspace) #0 {
  %use = getelementptr %Workspace, ptr %workspace, i64 0, i32 1
  %memory.field = getelementptr %Workspace, ptr %workspace, i64 0, i32 4
  %size.field = getelementptr %Workspace, ptr %workspace, i64 0, i32 5
  %size = load i64, ptr %size.field
  %large = icmp ugt i64 %size, 67108864
  br i1 %large, label %discard, label %end
discard:
  %memory = load ptr, ptr %memory.field
  call void @free(ptr %memory)
  store ptr null, ptr %memory.field
  store i64 0, ptr %size.field
  br label %end
end:
  store atomic i64 0, ptr %use release, align 8
  ret void
}

; A workspace for this call, with %common bytes and %each more for every thread. It has up to
; %wanted helpers, and fewer if memory is short. Null if there is too little even for one thread.
define internal ptr @open(ptr %frame, i64 %common, i64 %each, i64 %wanted) #0 {
entry:
  %workspace = call ptr @borrow()
  %missing = icmp eq ptr %workspace, null
  br i1 %missing, label %fail, label %measure
measure:
  %arguments.field = getelementptr i8, ptr %frame, i64 56
  %arguments = load i64, ptr %arguments.field
  %results.field = getelementptr i8, ptr %frame, i64 96
  %results = load i64, ptr %results.field
  %pointers = add i64 %arguments, %results
  %table = mul i64 %pointers, 8
  %padded = add i64 %table, 63
  %fixed = add i64 %padded, %common
  %most = call i64 @count_helpers(ptr %frame, i64 %wanted)
  br label %try
try:
  %helpers = phi i64 [%most, %measure], [%fewer, %short]
  %threads = add i64 %helpers, 1
  %scratch = mul i64 %threads, %each
  %bytes = add i64 %fixed, %scratch
  %enough = call i1 @reserve(ptr %workspace, i64 %bytes)
  br i1 %enough, label %fill, label %short
short:
  %fewer = lshr i64 %helpers, 1
  %alone = icmp eq i64 %helpers, 0
  br i1 %alone, label %undo, label %try
fill:
  %room.field = getelementptr %Crew, ptr %workspace, i64 0, i32 5
  store i64 %helpers, ptr %room.field
  %frame.field = getelementptr %Workspace, ptr %workspace, i64 0, i32 3
  store ptr %frame, ptr %frame.field
  %memory.field = getelementptr %Workspace, ptr %workspace, i64 0, i32 4
  %io = load ptr, ptr %memory.field
  %beyond = getelementptr i8, ptr %io, i64 %padded
  %rest = call ptr @llvm.ptrmask.p0.i64(ptr %beyond, i64 -64)
  %rest.field = getelementptr %Workspace, ptr %workspace, i64 0, i32 6
  store ptr %rest, ptr %rest.field
  %argument.list = call ptr @follow(ptr %frame, i64 72)
  %result.list = call ptr @follow(ptr %frame, i64 112)
  call void @collect(ptr %io, ptr %argument.list, i64 %arguments)
  %io.results = getelementptr ptr, ptr %io, i64 %arguments
  call void @collect(ptr %io.results, ptr %result.list, i64 %results)
  ret ptr %workspace
undo:
  call void @close(ptr %workspace)
  br label %fail
fail:
  ret ptr null
}

; 8 is XLA_FFI_Error_Code_RESOURCE_EXHAUSTED.
define internal ptr @out_of_memory(ptr %frame) #0 {
  %error = call ptr @ask(ptr %frame, i64 48, i64 28, ptr @no_memory, ptr inttoptr (i64 8 to ptr),
                         ptr null)
  ret ptr %error
}

; Whether this call only asks for the version of the interface, which it is then given.
define internal i1 @describe(ptr %frame) #0 {
  %extension = call ptr @follow(ptr %frame, i64 8)
  %asked = icmp ne ptr %extension, null
  br i1 %asked, label %answer, label %end
answer:
  %metadata = call ptr @follow(ptr %extension, i64 24)
  %version = getelementptr i8, ptr %metadata, i64 24
  store <2 x i32> <i32 0, i32 3>, ptr %version, align 4
  br label %end
end:
  ret i1 %asked
}

; %grain is the number of rows that a thread claims at once, and %share the number worth a thread.
define ptr @kinegrad_run_kernel(ptr %frame, ptr %prepare, ptr %block, i64 %bytes, i64 %lanes,
                                i64 %grain, i64 %share) #0 {
entry:
  %asked = call i1 @describe(ptr %frame)
  br i1 %asked, label %succeed, label %measure
measure:
  %batched = icmp sgt i64 %lanes, 1
  br i1 %batched, label %batch, label %open
batch:
  %results.field = getelementptr i8, ptr %frame, i64 96
  %results = load i64, ptr %results.field
  %result.list = call ptr @follow(ptr %frame, i64 112)
  %result = load ptr, ptr %result.list
  %dims = call ptr @follow(ptr %result, i64 40)
  %length = load i64, ptr %dims
  call void @advise_results(ptr %result.list, i64 %results)
  br label %open
open:
  %rows = phi i64 [1, %measure], [%length, %batch]
  %spare = sub i64 %lanes, 1
  %rounded = add i64 %rows, %spare
  %shares = udiv i64 %rounded, %share
  %wanted = sub i64 %shares, 1
  %workspace = call ptr @open(ptr %frame, i64 0, i64 %bytes, i64 %wanted)
  %failed = icmp eq ptr %workspace, null
  br i1 %failed, label %fail, label %run
run:
  %io.field = getelementptr %Workspace, ptr %workspace, i64 0, i32 4
  %io = load ptr, ptr %io.field
  %scratch.field = getelementptr %Workspace, ptr %workspace, i64 0, i32 6
  %scratch = load ptr, ptr %scratch.field
  call void @kinegrad_launch(ptr %workspace, ptr %prepare, ptr %block, ptr %io, ptr %scratch,
                             i64 %bytes, i64 %rows, i64 %lanes, i64 %grain, i64 %wanted)
  call void @close(ptr %workspace)
  br label %succeed
succeed:
  ret ptr null
fail:
  %error = call ptr @out_of_memory(ptr %frame)
  ret ptr %error
}

; Helpers are woken at the start, so that they have arrived by the first launch.
define ptr @kinegrad_run_program(ptr %frame, ptr %program, i64 %common, i64 %each,
                                 i64 %wanted) #0 {
  %asked = call i1 @describe(ptr %frame)
  br i1 %asked, label %succeed, label %open
open:
  %workspace = call ptr @open(ptr %frame, i64 %common, i64 %each, i64 %wanted)
  %failed = icmp eq ptr %workspace, null
  br i1 %failed, label %fail, label %run
run:
  %io.field = getelementptr %Workspace, ptr %workspace, i64 0, i32 4
  %io = load ptr, ptr %io.field
  %arena.field = getelementptr %Workspace, ptr %workspace, i64 0, i32 6
  %arena = load ptr, ptr %arena.field
  %expects = getelementptr %Crew, ptr %workspace, i64 0, i32 4
  store atomic i64 1, ptr %expects monotonic, align 8
  call void @recruit(ptr %workspace, i64 %wanted)
  call void %program(ptr %io, ptr %arena, ptr %workspace)
  store atomic i64 0, ptr %expects monotonic, align 8
  call void @close(ptr %workspace)
  br label %succeed
succeed:
  ret ptr null
fail:
  %error = call ptr @out_of_memory(ptr %frame)
  ret ptr %error
}
