; What every static library has: its instance's memory and helper threads, its channels, and the
; search for a name. It follows threads.ll in one module, and has no global state.

; 0 the crew, 1 whether the helpers are to end, 2 how many there are, 3 the allocation,
; 4 the sem_t that they sleep on, 5 the pthread_mutex_t of `set` and `get`, 6 their pthread_t.
; It takes the first 1,024 bytes of the instance.
%Instance = type { %Crew, i64, i64, ptr, [8 x i64], [8 x i64], [63 x i64] }
; A triple buffer, whose slots follow at 64 bytes. Each field is the number of a slot.
; 0 the one between writer and reader, plus 4 if it is new; 1 the reader's; 2 the one to write;
; 3 the one that was written last, which the writer may go on reading
%Channel = type { i64, i64, i64, i64 }

@no_crew = private constant %Crew zeroinitializer

declare ptr @calloc(i64, i64)
declare void @free(ptr)
declare i32 @strcmp(ptr, ptr)
declare i32 @sched_getaffinity(i32, i64, ptr)
declare i32 @sem_init(ptr, i32, i32)
declare i32 @sem_post(ptr)
declare i32 @sem_wait(ptr)
declare i32 @sem_destroy(ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_join(i64, ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_mutex_destroy(ptr)

define internal i1 @wake(ptr %instance) #0 {
  %semaphore = getelementptr %Instance, ptr %instance, i64 0, i32 4
  %error = call i32 @sem_post(ptr %semaphore)
  %woken = icmp eq i32 %error, 0
  ret i1 %woken
}

define internal ptr @serve(ptr %instance) #0 {
entry:
  %ending = getelementptr %Instance, ptr %instance, i64 0, i32 1
  %semaphore = getelementptr %Instance, ptr %instance, i64 0, i32 4
  br label %sleep
sleep:
  %error = call i32 @sem_wait(ptr %semaphore)
  %interrupted = icmp ne i32 %error, 0
  br i1 %interrupted, label %sleep, label %awake
awake:
  %flag = load atomic i64, ptr %ending acquire, align 8
  %ends = icmp ne i64 %flag, 0
  br i1 %ends, label %end, label %help
help:
  call void @kinegrad_help(ptr %instance)
  br label %sleep
end:
  ret ptr null
}

; The cores that this thread may run on, or 1 if that is not known.
define internal i32 @count_cores() #0 {
  %set = alloca i1024, align 8
  store i1024 1, ptr %set, align 8
  %error = call i32 @sched_getaffinity(i32 0, i64 128, ptr %set)
  %mask = load i1024, ptr %set, align 8
  %count = call i1024 @llvm.ctpop.i1024(i1024 %mask)
  %cores = trunc i1024 %count to i32
  ret i32 %cores
}

; An instance of %common bytes and %each more for every helper, or null. It has up to %useful
; helpers, and fewer if the system refuses one.
define internal ptr @open(i64 %common, i64 %each, i32 %threads, i64 %useful) #0 {
entry:
  %supported = call i1 @is_supported()
  %positive = icmp sgt i32 %threads, 0
  %possible = and i1 %supported, %positive
  br i1 %possible, label %allocate, label %fail
allocate:
  %all = zext i32 %threads to i64
  %others = sub i64 %all, 1
  %needed = call i64 @llvm.umin.i64(i64 %others, i64 %useful)
  %wanted = call i64 @llvm.umin.i64(i64 %needed, i64 63)
  %scratch = mul i64 %wanted, %each
  %bytes = add i64 %common, %scratch
  %padded = add i64 %bytes, 127
  %allocation = call ptr @calloc(i64 1, i64 %padded)
  %failed = icmp eq ptr %allocation, null
  br i1 %failed, label %fail, label %fill
fill:
  %beyond = getelementptr i8, ptr %allocation, i64 63
  %instance = call ptr @llvm.ptrmask.p0.i64(ptr %beyond, i64 -64)
  %room.field = getelementptr %Crew, ptr %instance, i64 0, i32 5
  %wake.field = getelementptr %Crew, ptr %instance, i64 0, i32 6
  %count.field = getelementptr %Instance, ptr %instance, i64 0, i32 2
  %allocation.field = getelementptr %Instance, ptr %instance, i64 0, i32 3
  %semaphore = getelementptr %Instance, ptr %instance, i64 0, i32 4
  %mutex = getelementptr %Instance, ptr %instance, i64 0, i32 5
  store ptr @wake, ptr %wake.field
  store ptr %allocation, ptr %allocation.field
  %ignored = call i32 @sem_init(ptr %semaphore, i32 0, i32 0)
  %unread = call i32 @pthread_mutex_init(ptr %mutex, ptr null)
  br label %test
test:
  %count = phi i64 [0, %fill], [%count.next, %start]
  %more = icmp ult i64 %count, %wanted
  br i1 %more, label %start, label %end
start:
  %count.next = add i64 %count, 1
  %thread = getelementptr %Instance, ptr %instance, i64 0, i32 6, i64 %count
  %error = call i32 @pthread_create(ptr %thread, ptr null, ptr @serve, ptr %instance)
  %started = icmp eq i32 %error, 0
  br i1 %started, label %test, label %end
end:
  store i64 %count, ptr %count.field
  store i64 %count, ptr %room.field
  ret ptr %instance
fail:
  ret ptr null
}

define internal void @close(ptr %instance) #0 {
entry:
  %ending = getelementptr %Instance, ptr %instance, i64 0, i32 1
  %count.field = getelementptr %Instance, ptr %instance, i64 0, i32 2
  %allocation.field = getelementptr %Instance, ptr %instance, i64 0, i32 3
  %semaphore = getelementptr %Instance, ptr %instance, i64 0, i32 4
  %mutex = getelementptr %Instance, ptr %instance, i64 0, i32 5
  %count = load i64, ptr %count.field
  store atomic i64 1, ptr %ending release, align 8
  br label %waking
waking:
  %j = phi i64 [0, %entry], [%j.next, %post]
  %asleep = icmp ult i64 %j, %count
  br i1 %asleep, label %post, label %joining
post:
  %j.next = add i64 %j, 1
  %woken = call i1 @wake(ptr %instance)
  br label %waking
joining:
  %k = phi i64 [0, %waking], [%k.next, %join]
  %running = icmp ult i64 %k, %count
  br i1 %running, label %join, label %end
join:
  %k.next = add i64 %k, 1
  %thread.field = getelementptr %Instance, ptr %instance, i64 0, i32 6, i64 %k
  %thread = load i64, ptr %thread.field
  %error = call i32 @pthread_join(i64 %thread, ptr null)
  br label %joining
end:
  %ignored = call i32 @sem_destroy(ptr %semaphore)
  %unread = call i32 @pthread_mutex_destroy(ptr %mutex)
  %allocation = load ptr, ptr %allocation.field
  call void @free(ptr %allocation)
  ret void
}

; Helpers are woken at the start, so that they have arrived by the first launch.
define internal void @run_with_helpers(ptr %program, ptr %io, ptr %arena, ptr %instance) #0 {
  %expects = getelementptr %Crew, ptr %instance, i64 0, i32 4
  store atomic i64 1, ptr %expects monotonic, align 8
  call void @recruit(ptr %instance, i64 63)
  call void %program(ptr %io, ptr %arena, ptr %instance)
  store atomic i64 0, ptr %expects monotonic, align 8
  ret void
}

define internal void @lock(ptr %instance) #0 {
  %mutex = getelementptr %Instance, ptr %instance, i64 0, i32 5
  %error = call i32 @pthread_mutex_lock(ptr %mutex)
  ret void
}

define internal void @unlock(ptr %instance) #0 {
  %mutex = getelementptr %Instance, ptr %instance, i64 0, i32 5
  %error = call i32 @pthread_mutex_unlock(ptr %mutex)
  ret void
}

; The slot that this field of a channel names.
define internal ptr @slot(ptr %channel, i64 %field, i64 %bytes) #0 {
  %place = getelementptr i64, ptr %channel, i64 %field
  %number = load i64, ptr %place
  %offset = mul i64 %number, %bytes
  %slots = getelementptr i8, ptr %channel, i64 64
  %slot = getelementptr i8, ptr %slots, i64 %offset
  ret ptr %slot
}

; Both sides then see slot 0.
define internal void @rewind(ptr %channel) #0 {
  store %Channel { i64 1, i64 0, i64 2, i64 0 }, ptr %channel
  ret void
}

; The reader takes the newest value.
define internal void @acquire(ptr %channel) #0 {
entry:
  %waiting = load atomic i64, ptr %channel monotonic, align 8
  %new = icmp uge i64 %waiting, 4
  br i1 %new, label %swap, label %end
swap:
  %front.field = getelementptr %Channel, ptr %channel, i64 0, i32 1
  %old = load i64, ptr %front.field
  %taken = atomicrmw xchg ptr %channel, i64 %old acq_rel
  %front = and i64 %taken, 3
  store i64 %front, ptr %front.field
  br label %end
end:
  ret void
}

define internal void @publish(ptr %channel) #0 {
  %back.field = getelementptr %Channel, ptr %channel, i64 0, i32 2
  %last.field = getelementptr %Channel, ptr %channel, i64 0, i32 3
  %written = load i64, ptr %back.field
  store i64 %written, ptr %last.field
  %new = or i64 %written, 4
  %taken = atomicrmw xchg ptr %channel, i64 %new acq_rel
  %back = and i64 %taken, 3
  store i64 %back, ptr %back.field
  ret void
}

; The index of %name, or -1, among the %count strings that begin at these offsets into %text.
define internal i32 @find(ptr %name, ptr %text, ptr %offsets, i32 %count) #0 {
entry:
  br label %test
test:
  %k = phi i32 [0, %entry], [%k.next, %compare]
  %more = icmp slt i32 %k, %count
  br i1 %more, label %compare, label %missing
compare:
  %k.next = add i32 %k, 1
  %offset.field = getelementptr i32, ptr %offsets, i32 %k
  %offset = load i32, ptr %offset.field
  %known = getelementptr i8, ptr %text, i32 %offset
  %order = call i32 @strcmp(ptr %name, ptr %known)
  %equal = icmp eq i32 %order, 0
  br i1 %equal, label %found, label %test
found:
  ret i32 %k
missing:
  ret i32 -1
}
