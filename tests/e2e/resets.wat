;; A guest that reports all the state that it can see, and then spoils what its payload names.
;; The payload is pairs of bytes: a command and its argument.

(import "wasi:io/poll@0.2.0" (instance $poll (export "pollable" (type (sub resource)))))
(alias export $poll "pollable" (type $pollable))
(import "wasi:clocks/monotonic-clock@0.2.0" (instance $clock
  (alias outer 1 $pollable (type $outer))
  (export "pollable" (type $inner (eq $outer)))
  (export "subscribe-duration" (func (param "when" u64) (result (own $inner))))))
(import "wasi:random/random@0.2.0" (instance $random (export "get-random-u64" (func (result u64)))))
(import "wasi:random/insecure@0.2.0" (instance $insecure
  (export "get-insecure-random-u64" (func (result u64)))))
(import "wasi:random/insecure-seed@0.2.0" (instance $seeds
  (export "insecure-seed" (func (result (tuple u64 u64))))))
(core module $scratch (memory (export "memory") 1)
  (func (export "read") (result i64) (i64.load (i32.const 0))))
(core instance $scratch (instantiate $scratch))
(core func $seed (canon lower (func $seeds "insecure-seed") (memory (core memory $scratch "memory"))))
(core func $open (canon lower (func $clock "subscribe-duration")))
(core func $close (canon resource.drop $pollable))
(core func $random (canon lower (func $random "get-random-u64")))
(core func $insecure (canon lower (func $insecure "get-insecure-random-u64")))
;; BESIDE

;; State in a module that shows it to nobody, made twice.
(core module $hidden
  (memory 1)
  (global $count (mut i32) (i32.const 0))
  (func (export "next") (result i32)
    (global.set $count (i32.add (global.get $count) (i32.const 1)))
    (i32.store (i32.const 60000) (i32.add (i32.load (i32.const 60000)) (i32.const 100)))
    (i32.add (global.get $count) (i32.load (i32.const 60000)))))
(core instance $first (instantiate $hidden))
(core instance $second (instantiate $hidden))

(core module $code
  (import "host" "open" (func $open (param i64) (result i32)))
  (import "host" "close" (func $close (param i32)))
  (import "host" "random" (func $random (result i64)))
  (import "host" "insecure" (func $insecure (result i64)))
  (import "host" "seed" (func $seed (param i32)))
  (import "scratch" "read" (func $read (result i64)))
  (import "first" "next" (func $first (result i32)))
  (import "second" "next" (func $second (result i32)))
  ;; IMPORTS
  (memory $main (export "memory") 80)
  (data (i32.const 0) "the first bytes")
  (data (i32.const 100) "out.report")
  (data (i32.const 70000) "from the file")
  (data $passive "x")
  (table $table 1 funcref)
  (elem $elements func $start)
  (global $heap (mut i32) (i32.const 4096))
  (global $seen (mut i64) (i64.const 0))
  (global $single (mut f32) (f32.const 1))
  (global $double (mut f64) (f64.const 1))
  (global $vector (mut v128) (v128.const i64x2 1 1))
  (global $function (mut funcref) (ref.null func))

  (func $start
    (i32.store (i32.const 70002) (i32.const 77))
    (i32.store (i32.const 200000) (i32.const 78))
    (global.set $double (f64.const 2))
    ;; START
  )
  (start $start)

  (func (export "realloc") (param i32 i32 i32 i32) (result i32)
    (global.get $heap)
    (global.set $heap
      (i32.and (i32.add (global.get $heap) (i32.add (local.get 3) (i32.const 7))) (i32.const -8))))

  (func $see (param i64)
    (global.set $seen
      (i64.add (i64.mul (global.get $seen) (i64.const 1099511628211)) (local.get 0))))
  (func $see32 (param i32) (call $see (i64.extend_i32_u (local.get 0))))

  (func $look (local $at i32)
    (loop $more
      (call $see (i64.load (local.get $at)))
      ;; Every byte of the first pages, and then the one that commands write in each page.
      (local.set $at (i32.add (local.get $at)
        (select (i32.const 8) (i32.const 4096) (i32.lt_u (local.get $at) (i32.const 262144)))))
      (br_if $more (i32.lt_u (local.get $at) (i32.shl (memory.size) (i32.const 16)))))
    (call $see32 (memory.size))
    (call $see32 (global.get $heap))
    (call $see32 (i32.reinterpret_f32 (global.get $single)))
    (call $see (i64.reinterpret_f64 (global.get $double)))
    (call $see (i64x2.extract_lane 1 (global.get $vector)))
    (call $see32 (ref.is_null (global.get $function)))
    (call $see32 (ref.is_null (table.get $table (i32.const 0))))
    (call $see32 (table.size $table))
    (call $see32 (call $first))
    (call $see32 (call $second)))

  (func $obey (param $command i32) (param $n i32) (local $a i32) (local $b i32)
    ;; w: writes a byte.
    (if (i32.eq (local.get $command) (i32.const 119)) (then
      (i32.store8 (i32.add (i32.const 8192) (i32.mul (local.get $n) (i32.const 1949))) (local.get $n))))
    ;; z: zeroes what the file and the start function wrote.
    (if (i32.eq (local.get $command) (i32.const 122)) (then
      (i64.store (i32.const 0) (i64.const 0))
      (memory.fill (i32.const 65536) (i32.const 0) (i32.const 140000))))
    ;; f: fills up to nearly all of the memory.
    (if (i32.eq (local.get $command) (i32.const 102)) (then
      (memory.fill (i32.const 65536) (local.get $n) (i32.mul (local.get $n) (i32.const 40000)))))
    ;; g: changes the globals.
    (if (i32.eq (local.get $command) (i32.const 103)) (then
      (global.set $single (f32.convert_i32_u (local.get $n)))
      (global.set $double (f64.convert_i32_u (local.get $n)))
      (global.set $vector (i32x4.splat (local.get $n)))
      (global.set $function (ref.func $start))))
    ;; s: spins through some time slices, after which it may be on another thread.
    (if (i32.eq (local.get $command) (i32.const 115)) (then
      (loop $more (br_if $more
        (i32.lt_u (local.tee $a (i32.add (local.get $a) (i32.const 1))) (i32.const 8000000))))))
    ;; m: grows the memory, and writes there.
    (if (i32.eq (local.get $command) (i32.const 109)) (then
      (i32.store (i32.shl (memory.grow (i32.const 1)) (i32.const 16)) (local.get $n))))
    ;; p: reads just past the memory that it starts with.
    (if (i32.eq (local.get $command) (i32.const 112)) (then
      (call $see32 (i32.load (i32.const 5242880)))))
    ;; h: opens two handles, and closes them in the order that swaps their numbers.
    (if (i32.eq (local.get $command) (i32.const 104)) (then
      (call $see32 (local.tee $a (call $open (i64.const 0))))
      (call $see32 (local.tee $b (call $open (i64.const 0))))
      (call $close (local.get $a))
      (call $close (local.get $b))))
    ;; l: leaves a handle open.
    (if (i32.eq (local.get $command) (i32.const 108)) (then
      (call $see32 (call $open (i64.const 0)))))
    ;; r, i: report a secure or an insecure random number.
    (if (i32.eq (local.get $command) (i32.const 114)) (then (call $see (call $random))))
    (if (i32.eq (local.get $command) (i32.const 105)) (then (call $see (call $insecure))))
    ;; e: reports the seed that hash tables are given.
    (if (i32.eq (local.get $command) (i32.const 101)) (then
      (call $seed (i32.const 0))
      (call $see (call $read))))
    ;; t: traps.
    (if (i32.eq (local.get $command) (i32.const 116)) (then unreachable))
    ;; COMMAND
  )

  (func (export "handle") (param $message i32) (result i32) (local $at i32) (local $end i32)
    ;; The message's id differs from call to call.
    (memory.fill (i32.load (local.get $message)) (i32.const 0) (i32.load offset=4 (local.get $message)))
    (call $look)
    (local.set $at (i32.load offset=24 (local.get $message)))
    (local.set $end (i32.add (local.get $at) (i32.load offset=28 (local.get $message))))
    (block $done (loop $more
      (br_if $done (i32.ge_u (local.get $at) (local.get $end)))
      (call $obey (i32.load8_u (local.get $at)) (i32.load8_u offset=1 (local.get $at)))
      (local.set $at (i32.add (local.get $at) (i32.const 2)))
      (br $more)))
    ;; The result at 200 is a list of one output at 300, whose payload is at 400.
    (i64.store (i32.const 400) (global.get $seen))
    (i32.store (i32.const 300) (i32.const 100))
    (i32.store (i32.const 304) (i32.const 10))
    (i32.store (i32.const 316) (i32.const 400))
    (i32.store (i32.const 320) (i32.const 8))
    (i32.store (i32.const 208) (i32.const 300))
    (i32.store (i32.const 212) (i32.const 1))
    (i32.const 200)))

(core instance $core (instantiate $code
  (with "scratch" (instance $scratch))
  (with "first" (instance $first))
  (with "second" (instance $second))
  (with "host" (instance
    (export "open" (func $open)) (export "close" (func $close))
    (export "random" (func $random)) (export "insecure" (func $insecure))
    (export "seed" (func $seed))
    ;; EXPORTS
  ))))
