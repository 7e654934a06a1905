; Spreads a kernel's blocks of rows over threads. This file allocates nothing, has no global state
; and knows nothing of XLA: its host supplies a crew, and threads that call @kinegrad_help.
;
; The caller and its helpers claim runs of blocks from one counter. The caller waits for claimed
; blocks and never for helpers, which may still be queued. A helper touches only the crew until it
; has a claim, so the crew alone must outlive the call. It serves one caller at a time.

; 0 board: the number of the launch (32 bits), its free seats (8) and its unclaimed runs (24).
;   A seat is a helper's share of the scratch memory, which it takes with its first claim.
; 1 the runs that helpers have finished, 2 the launch
; 3 the helpers that have been woken and have not left
; 4 whether more launches are to come, so that helpers should wait for them
; 5 the number of helpers that the scratch memory has room for, up to 255
; 6 i1 wake(ptr crew), which has one more thread call @kinegrad_help, or returns false
%Crew = type { i64, i64, ptr, i64, i64, i64, ptr }
; prepare, block, the table of arguments and results, scratch, its bytes for each thread,
; rows, rows in a block, rows in a run, runs
%Launch = type { ptr, ptr, ptr, ptr, i64, i64, i64, i64, i64 }

declare i32 @sched_yield()

; Does the run that was claimed when %left were unclaimed.
define internal void @work(ptr %launch, i64 %seat, i1 %prepared, i64 %left) #0 {
entry:
  %fields = load %Launch, ptr %launch
  %prepare = extractvalue %Launch %fields, 0
  %block = extractvalue %Launch %fields, 1
  %io = extractvalue %Launch %fields, 2
  %memory = extractvalue %Launch %fields, 3
  %bytes = extractvalue %Launch %fields, 4
  %rows = extractvalue %Launch %fields, 5
  %lanes = extractvalue %Launch %fields, 6
  %length = extractvalue %Launch %fields, 7
  %runs = extractvalue %Launch %fields, 8
  %offset = mul i64 %seat, %bytes
  %scratch = getelementptr i8, ptr %memory, i64 %offset
  %run = sub i64 %runs, %left
  %start = mul i64 %run, %length
  %wanted = add i64 %start, %length
  %stop = call i64 @llvm.smin.i64(i64 %wanted, i64 %rows)
  br i1 %prepared, label %each, label %once
once:
  call void %prepare(ptr %scratch, ptr %io, i64 0, i64 0)
  br label %each
each:
  %first = phi i64 [%start, %entry], [%start, %once], [%next, %each]
  %rest = sub i64 %rows, %first
  %count = call i64 @llvm.smin.i64(i64 %rest, i64 %lanes)
  call void %block(ptr %scratch, ptr %io, i64 %first, i64 %count)
  %next = add i64 %first, %lanes
  %more = icmp slt i64 %next, %stop
  br i1 %more, label %each, label %end
end:
  ret void
}

; Takes part in launches until no more are to come, or none has come for about a millisecond.
; While it waits, it offers its core to other threads after every 64 looks at the board.
define void @kinegrad_help(ptr %crew) #0 {
entry:
  %done = getelementptr %Crew, ptr %crew, i64 0, i32 1
  %launch.field = getelementptr %Crew, ptr %crew, i64 0, i32 2
  %present = getelementptr %Crew, ptr %crew, i64 0, i32 3
  %expects.field = getelementptr %Crew, ptr %crew, i64 0, i32 4
  br label %begin
begin:
  %joined = phi i64 [-1, %entry], [%number, %claimed]
  %seat = phi i64 [0, %entry], [%own, %claimed]
  br label %look
look:
  %looks = phi i64 [0, %begin], [%looks, %claim], [%looks.next, %wait], [%looks.next, %yield]
  %board = load atomic i64, ptr %crew monotonic, align 8
  %left = and i64 %board, 16777215
  %upper = lshr i64 %board, 24
  %seats = and i64 %upper, 255
  %number = lshr i64 %board, 32
  %seated = icmp eq i64 %number, %joined
  %own = select i1 %seated, i64 %seat, i64 %seats
  %has.work = icmp ne i64 %left, 0
  %has.seat = icmp ne i64 %own, 0
  %can = and i1 %has.work, %has.seat
  br i1 %can, label %claim, label %idle
claim:
  %taken = select i1 %seated, i64 1, i64 16777217
  %after = sub i64 %board, %taken
  %exchange = cmpxchg ptr %crew, i64 %board, i64 %after acquire monotonic
  %won = extractvalue { i64, i1 } %exchange, 1
  br i1 %won, label %claimed, label %look
claimed:
  %launch = load ptr, ptr %launch.field
  call void @work(ptr %launch, i64 %own, i1 %seated, i64 %left)
  %finished = atomicrmw add ptr %done, i64 1 release
  br label %begin
idle:
  %looks.next = add i64 %looks, 1
  %expects = load atomic i64, ptr %expects.field monotonic, align 8
  %expected = icmp ne i64 %expects, 0
  %patient = icmp ult i64 %looks, 262144
  %stays = and i1 %expected, %patient
  br i1 %stays, label %wait, label %leave
wait:
  %phase = and i64 %looks.next, 63
  %due = icmp eq i64 %phase, 0
  br i1 %due, label %yield, label %look
yield:
  %ignored = call i32 @sched_yield()
  br label %look
leave:
  %others = atomicrmw sub ptr %present, i64 1 monotonic
  ret void
}

; Wakes helpers until there are %wanted, or as many as there is room for.
define internal void @recruit(ptr %crew, i64 %wanted) #0 {
entry:
  %present = getelementptr %Crew, ptr %crew, i64 0, i32 3
  %room.field = getelementptr %Crew, ptr %crew, i64 0, i32 5
  %wake.field = getelementptr %Crew, ptr %crew, i64 0, i32 6
  %room = load i64, ptr %room.field
  %most = call i64 @llvm.smin.i64(i64 %wanted, i64 %room)
  br label %test
test:
  %k = phi i64 [0, %entry], [%k.next, %ask]
  %count = load atomic i64, ptr %present monotonic, align 8
  %reached = call i64 @llvm.smax.i64(i64 %count, i64 %k)
  %few = icmp slt i64 %reached, %most
  br i1 %few, label %ask, label %end
ask:
  %k.next = add i64 %k, 1
  %before = atomicrmw add ptr %present, i64 1 monotonic
  %wake = load ptr, ptr %wake.field
  %woken = call i1 %wake(ptr %crew)
  br i1 %woken, label %test, label %refused
refused:
  %undone = atomicrmw sub ptr %present, i64 1 monotonic
  store i64 0, ptr %room.field
  br label %end
end:
  ret void
}

; Runs a kernel on all its rows. %grain is the least number of rows in a run, and a multiple of
; %lanes. Helpers that are present take part, and more are woken if there are fewer than %wanted.
define void @kinegrad_launch(ptr %crew, ptr %prepare, ptr %block, ptr %io, ptr %scratch, i64 %bytes,
                             i64 %rows, i64 %lanes, i64 %grain, i64 %wanted) #0 {
entry:
  %launch = alloca %Launch
  %done = getelementptr %Crew, ptr %crew, i64 0, i32 1
  %launch.field = getelementptr %Crew, ptr %crew, i64 0, i32 2
  %room.field = getelementptr %Crew, ptr %crew, i64 0, i32 5
  %room = load i64, ptr %room.field
  %has.room = icmp sgt i64 %room, 0
  %divides = icmp sgt i64 %rows, %grain
  %shared = and i1 %has.room, %divides
  %excess = lshr i64 %rows, 23
  %longer = mul i64 %excess, %lanes
  %least = add i64 %grain, %longer
  %length = select i1 %shared, i64 %least, i64 %rows
  %last = sub i64 %rows, 1
  %whole = udiv i64 %last, %length
  %runs = add i64 %whole, 1
  %l0 = insertvalue %Launch poison, ptr %prepare, 0
  %l1 = insertvalue %Launch %l0, ptr %block, 1
  %l2 = insertvalue %Launch %l1, ptr %io, 2
  %l3 = insertvalue %Launch %l2, ptr %scratch, 3
  %l4 = insertvalue %Launch %l3, i64 %bytes, 4
  %l5 = insertvalue %Launch %l4, i64 %rows, 5
  %l6 = insertvalue %Launch %l5, i64 %lanes, 6
  %l7 = insertvalue %Launch %l6, i64 %length, 7
  %l8 = insertvalue %Launch %l7, i64 %runs, 8
  store %Launch %l8, ptr %launch
  br i1 %shared, label %post, label %alone
alone:
  call void @work(ptr %launch, i64 0, i1 false, i64 1)
  ret void
post:
  ; The caller keeps the first run for itself.
  store ptr %launch, ptr %launch.field
  store atomic i64 0, ptr %done monotonic, align 8
  %old = load atomic i64, ptr %crew monotonic, align 8
  %filled = or i64 %old, 4294967295
  %number = add i64 %filled, 1
  %seats = shl i64 %room, 24
  %with.seats = or i64 %number, %seats
  %posted = or i64 %with.seats, %whole
  store atomic i64 %posted, ptr %crew release, align 8
  br label %claimed
claimed:
  %own = phi i64 [0, %post], [%own.next, %claim]
  %at = phi i64 [%runs, %post], [%left, %claim]
  %unclaimed = sub i64 %at, 1
  %useful = call i64 @llvm.smin.i64(i64 %wanted, i64 %unclaimed)
  call void @recruit(ptr %crew, i64 %useful)
  %prepared = icmp ne i64 %own, 0
  call void @work(ptr %launch, i64 0, i1 %prepared, i64 %at)
  %own.next = add i64 %own, 1
  br label %look
look:
  %board = load atomic i64, ptr %crew monotonic, align 8
  %left = and i64 %board, 16777215
  %has.work = icmp ne i64 %left, 0
  br i1 %has.work, label %claim, label %wait
claim:
  %after = sub i64 %board, 1
  %exchange = cmpxchg ptr %crew, i64 %board, i64 %after monotonic monotonic
  %won = extractvalue { i64, i1 } %exchange, 1
  br i1 %won, label %claimed, label %look
wait:
  %theirs = load atomic i64, ptr %done acquire, align 8
  %finished = add i64 %theirs, %own.next
  %pending = icmp slt i64 %finished, %runs
  br i1 %pending, label %yield, label %end
yield:
  %ignored = call i32 @sched_yield()
  br label %wait
end:
  ret void
}
