;; The component around Go's module. `caddis wrap` puts that module in the place of $go.
;;
;; Arguments and results cross in a memory of their own, the exchange. So the host never calls Go's
;; allocator, which may start a collection or run another goroutine where no call out is allowed.
(component
  (core module $go)

  ;; The contract, caddis:handler.

  (import "caddis:handler/types@0.1.1" (instance $types
    (type $header' (record (field "name" string) (field "value" string)))
    (export "header" (type $header (eq $header')))
    (type $position' (record
      (field "stream-name" string) (field "sequence" u64) (field "stored-at-ns" u64)))
    (export "position" (type $position (eq $position')))
    (type $message' (record
      (field "id" string) (field "subject" string) (field "headers" (list $header))
      (field "payload" (list u8)) (field "position" (option $position))
      (field "reply-to" (option string)) (field "attempt" u32) (field "replays" u32)))
    (export "message" (type (eq $message')))
    (type $output' (record
      (field "subject" string) (field "headers" (list $header)) (field "payload" (list u8))
      (field "dedupe-id" (option string))))
    (export "output" (type (eq $output')))
    (type $problem' (record
      (field "code" string) (field "reason" string) (field "retry-after-ms" (option u64))))
    (export "problem" (type $problem (eq $problem')))
    (type $failure' (variant
      (case "retry" $problem) (case "unavailable" $problem) (case "reject" $problem)))
    (export "failure" (type (eq $failure')))))
  (alias export $types "header" (type $header))
  (alias export $types "message" (type $message))
  (alias export $types "output" (type $output))
  (alias export $types "failure" (type $failure))

  (import "caddis:handler/log@0.1.1" (instance $log
    (type $level' (enum "trace" "debug" "info" "warn" "error"))
    (export "level" (type $level (eq $level')))
    (export "write" (func (param "level" $level) (param "text" string)))))

  (import "caddis:handler/config@0.1.1" (instance $config
    (export "get" (func (param "key" string) (result (option string))))))

  (import "caddis:handler/kv@0.1.1" (instance $kv
    (type $entry' (record (field "value" (list u8)) (field "revision" u64)))
    (export "entry" (type $entry (eq $entry')))
    (type $error' (variant (case "denied" string) (case "conflict") (case "invalid" string)
      (case "unavailable" string) (case "other" string)))
    (export "error" (type $error (eq $error')))
    (export "get" (func (param "bucket" string) (param "key" string)
      (result (result (option $entry) (error $error)))))
    (type $write (func (param "bucket" string) (param "key" string) (param "value" (list u8))
      (result (result u64 (error $error)))))
    (export "put" (func (type $write)))
    (export "create" (func (type $write)))
    (export "update" (func (param "bucket" string) (param "key" string) (param "value" (list u8))
      (param "revision" u64) (result (result u64 (error $error)))))
    (export "delete" (func (param "bucket" string) (param "key" string)
      (param "revision" (option u64)) (result (result (error $error)))))))

  (import "caddis:handler/http@0.1.1" (instance $http
    (type $request' (record (field "method" string) (field "url" string)
      (field "headers" (list $header)) (field "body" (list u8))))
    (export "request" (type $request (eq $request')))
    (type $response' (record
      (field "status" u16) (field "headers" (list $header)) (field "body" (list u8))))
    (export "response" (type $response (eq $response')))
    (type $error' (variant (case "denied" string) (case "invalid" string)
      (case "unavailable" string) (case "other" string)))
    (export "error" (type $error (eq $error')))
    (export "send" (func (param "request" $request) (result (result $response (error $error)))))))

  (import "caddis:handler/state@0.1.1" (instance $state
    (type $error' (variant (case "denied" string) (case "invalid" string) (case "other" string)))
    (export "error" (type $error (eq $error')))
    (export "get" (func (param "message-id" string)
      (result (result (option (list u8)) (error $error)))))
    (export "set" (func (param "message-id" string) (param "value" (option (list u8)))
      (result (result (error $error)))))))

  (import "caddis:handler/timers@0.1.1" (instance $timers
    (type $error' (variant (case "denied" string) (case "invalid" string) (case "other" string)))
    (export "error" (type $error (eq $error')))
    (export "set" (func (param "message-id" string) (param "output" $output) (param "due-ms" u64)
      (param "name" (option string)) (result (result (error $error)))))
    (export "cancel" (func (param "message-id" string) (param "name" string)
      (result (result (error $error)))))))

  (import "caddis:handler/sql@0.1.1" (instance $sql
    (type $value' (variant (case "null") (case "boolean" bool) (case "integer" s64)
      (case "real" f64) (case "text" string) (case "bytes" (list u8))))
    (export "value" (type $value (eq $value')))
    (type $rows' (record
      (field "columns" (list string)) (field "rows" (list (list $value))) (field "affected" u64)))
    (export "rows" (type $rows (eq $rows')))
    (type $refusal' (record (field "sqlstate" string) (field "reason" string)))
    (export "refusal" (type $refusal (eq $refusal')))
    (type $error' (variant (case "denied" string) (case "invalid" string) (case "refused" $refusal)
      (case "unavailable" string) (case "other" string)))
    (export "error" (type $error (eq $error')))
    (export "query" (func (param "database" string) (param "statement" string)
      (param "parameters" (list $value)) (result (result $rows (error $error)))))))

  (import "caddis:handler/requests@0.1.1" (instance $requests
    (type $reply' (record (field "headers" (list $header)) (field "payload" (list u8))))
    (export "reply" (type $reply (eq $reply')))
    (type $error' (variant (case "denied" string) (case "invalid" string)
      (case "unavailable" string) (case "other" string)))
    (export "error" (type $error (eq $error')))
    (export "send" (func (param "subject" string) (param "headers" (list $header))
      (param "payload" (list u8)) (result (result $reply (error $error)))))))

  ;; What Go's runtime needs of WASI 0.2.

  (import "wasi:io/error@0.2.0" (instance $io-error (export "error" (type (sub resource)))))
  (alias export $io-error "error" (type $cause))
  (import "wasi:io/poll@0.2.0" (instance $poll
    (export "pollable" (type $pollable (sub resource)))
    (export "[method]pollable.block" (func (param "self" (borrow $pollable))))))
  (alias export $poll "pollable" (type $pollable))
  (import "wasi:io/streams@0.2.0" (instance $streams
    (export "output-stream" (type $stream (sub resource)))
    (type $error' (variant (case "last-operation-failed" (own $cause)) (case "closed")))
    (export "stream-error" (type $error (eq $error')))
    (export "[method]output-stream.blocking-write-and-flush" (func (param "self" (borrow $stream))
      (param "contents" (list u8)) (result (result (error $error)))))))
  (alias export $streams "output-stream" (type $stream))
  (import "wasi:cli/stdout@0.2.0" (instance $stdout (export "get-stdout" (func (result (own $stream))))))
  (import "wasi:cli/stderr@0.2.0" (instance $stderr (export "get-stderr" (func (result (own $stream))))))
  (import "wasi:cli/exit@0.2.0" (instance $exit (export "exit" (func (param "status" (result))))))
  (import "wasi:clocks/monotonic-clock@0.2.0" (instance $monotonic
    (export "now" (func (result u64)))
    (export "subscribe-duration" (func (param "when" u64) (result (own $pollable))))))
  (import "wasi:clocks/wall-clock@0.2.0" (instance $wall
    (type $datetime' (record (field "seconds" u64) (field "nanoseconds" u32)))
    (export "datetime" (type $datetime (eq $datetime')))
    (export "now" (func (result $datetime)))))
  (import "wasi:random/random@0.2.0" (instance $random (export "get-random-u64" (func (result u64)))))
  (import "wasi:random/insecure-seed@0.2.0" (instance $seed
    (export "insecure-seed" (func (result (tuple u64 u64))))))

  ;; The exchange. Below 8192 is the scratch space of $preview1, and from there on the data of one
  ;; crossing, which internal/abi writes and reads.

  (core module $exchange
    ;; An instance whose memory has grown cannot be reset, so there is room for large messages.
    (memory (export "memory") 16)
    (global $top (mut i32) (i32.const 8192))
    ;; Go's memory does not exist yet, so $start fills in the two copies.
    (table (export "copies") 2 2 funcref)
    (type $copy (func (param i32 i32 i32)))
    (func $from-go (export "from-go") (type $copy)
      (call_indirect (type $copy) (local.get 0) (local.get 1) (local.get 2) (i32.const 0)))
    (func (export "to-go") (type $copy)
      (call_indirect (type $copy) (local.get 0) (local.get 1) (local.get 2) (i32.const 1)))
    (func $allocate (param $size i32) (result i32) (local $at i32) (local $lacking i32)
      (local.set $at (i32.and (i32.add (global.get $top) (i32.const 7)) (i32.const -8)))
      (global.set $top (i32.add (local.get $at) (local.get $size)))
      (local.set $lacking
        (i32.sub (i32.add (i32.shr_u (global.get $top) (i32.const 16)) (i32.const 1)) (memory.size)))
      (if (i32.gt_s (local.get $lacking) (i32.const 0))
        (then (if (i32.lt_s (memory.grow (local.get $lacking)) (i32.const 0)) (then unreachable))))
      (local.get $at))
    ;; UTF-8 needs no second try, so the host never resizes a block.
    (func (export "realloc") (param i32 i32 i32 i32) (result i32) (call $allocate (local.get 3)))
    (func $clear (export "clear") (param i32) (global.set $top (i32.const 8192)))
    (func (export "put") (param $from i32) (param $size i32)
      (call $clear (i32.const 0))
      (call $from-go (call $allocate (local.get $size)) (local.get $from) (local.get $size)))
    (func (export "top") (result i32) (global.get $top))
    (func (export "trap") unreachable))
  (core instance $exchange (instantiate $exchange))
  (alias core export $exchange "memory" (core memory $memory))
  (alias core export $exchange "realloc" (core func $realloc))
  (alias core export $exchange "clear" (core func $clear))

  ;; WASI preview 1, which Go calls: clocks, sleep, random numbers and printing, and no files.
  ;;
  ;; The host resets an instance only if it asked for no time and no random number as it started.
  ;; Go's runtime asks for both, so it gets a count of its readings and a seed for hash tables.

  (core module $preview1
    (import "exchange" "memory" (memory 1))
    (import "exchange" "from-go" (func $from-go (param i32 i32 i32)))
    (import "exchange" "to-go" (func $to-go (param i32 i32 i32)))
    (import "wasi" "stdout" (func $stdout (result i32)))
    (import "wasi" "stderr" (func $stderr (result i32)))
    (import "wasi" "write" (func $write (param i32 i32 i32 i32)))
    (import "wasi" "exit" (func $exit (param i32)))
    (import "wasi" "monotonic" (func $monotonic (result i64)))
    (import "wasi" "wall" (func $wall (param i32)))
    (import "wasi" "subscribe" (func $subscribe (param i64) (result i32)))
    (import "wasi" "block" (func $block (param i32)))
    (import "wasi" "unsubscribe" (func $unsubscribe (param i32)))
    (import "wasi" "random" (func $random (result i64)))
    (import "wasi" "seed" (func $seed (param i32)))

    ;; The monotonic clock is this count until it reaches 1000, and then goes on from there.
    (global $readings (mut i64) (i64.const 0))
    (global $is-seeded (mut i32) (i32.const 0))
    (func $run-clock (export "run-clock") (global.set $readings (i64.const 1000)))
    (func $hash-seed (export "hash-seed") (result i64) (call $seed (i32.const 0)) (i64.load (i32.const 0)))

    (func $load (param $at i32) (result i64)
      (call $from-go (i32.const 0) (local.get $at) (i32.const 8))
      (i64.load (i32.const 0)))
    (func $store (param $at i32) (param $value i64) (param $size i32)
      (i64.store (i32.const 0) (local.get $value))
      (call $to-go (local.get $at) (i32.const 0) (local.get $size)))
    (func $least (param i32 i32) (result i32)
      (select (local.get 0) (local.get 1) (i32.lt_u (local.get 0) (local.get 1))))

    (func (export "clock_time_get") (param $clock i32) (param i64) (param $out i32) (result i32)
      (call $store (local.get $out)
        (if (result i64) (local.get $clock)
          (then
            (if (result i64) (i64.lt_u (global.get $readings) (i64.const 1000))
              (then (global.set $readings (i64.add (global.get $readings) (i64.const 1))) (global.get $readings))
              (else (i64.add (call $monotonic) (global.get $readings)))))
          (else
            (call $run-clock)
            (call $wall (i32.const 0))
            (i64.add (i64.mul (i64.load (i32.const 0)) (i64.const 1_000_000_000))
              (i64.load32_u (i32.const 8)))))
        (i32.const 8))
      (i32.const 0))

    ;; With no files, the only subscription is the timeout, whose event Go does not read.
    (func (export "poll_oneoff") (param $in i32) (param i32 i32) (param $count i32) (result i32)
      (local $timer i32)
      (call $run-clock)
      (local.set $timer (call $subscribe (call $load (i32.add (local.get $in) (i32.const 24)))))
      (call $block (local.get $timer))
      (call $unsubscribe (local.get $timer))
      (call $store (local.get $count) (i64.const 0) (i32.const 4))
      (i32.const 0))

    ;; The first call is the runtime's own.
    (func (export "random_get") (param $at i32) (param $left i32) (result i32) (local $size i32)
      (loop $more
        (local.set $size (call $least (local.get $left) (i32.const 8)))
        (call $store (local.get $at)
          (if (result i64) (global.get $is-seeded) (then (call $random)) (else (call $hash-seed)))
          (local.get $size))
        (local.set $at (i32.add (local.get $at) (local.get $size)))
        (br_if $more (local.tee $left (i32.sub (local.get $left) (local.get $size)))))
      (global.set $is-seeded (i32.const 1))
      (i32.const 0))

    ;; Go passes one buffer. The two streams' handles are kept at 20 and 24.
    (func (export "fd_write") (param $fd i32) (param $buffer i32) (param i32) (param $out i32) (result i32)
      (local $slot i32) (local $at i32) (local $left i32) (local $size i32)
      (if (i32.gt_u (i32.sub (local.get $fd) (i32.const 1)) (i32.const 1)) (then (return (i32.const 8))))
      (local.set $slot (i32.shl (local.get $fd) (i32.const 2)))
      (if (i32.eqz (i32.load offset=16 (local.get $slot)))
        (then (i32.store offset=16 (local.get $slot)
          (if (result i32) (i32.eq (local.get $fd) (i32.const 1)) (then (call $stdout)) (else (call $stderr))))))
      (call $from-go (i32.const 0) (local.get $buffer) (i32.const 8))
      (local.set $at (i32.load (i32.const 0)))
      (local.set $left (i32.load (i32.const 4)))
      (call $to-go (local.get $out) (i32.const 4) (i32.const 4))
      (loop $more
        (local.set $size (call $least (local.get $left) (i32.const 4096)))
        (call $from-go (i32.const 4096) (local.get $at) (local.get $size))
        (call $write (i32.load offset=16 (local.get $slot)) (i32.const 4096) (local.get $size) (i32.const 0))
        (local.set $at (i32.add (local.get $at) (local.get $size)))
        (br_if $more (local.tee $left (i32.sub (local.get $left) (local.get $size)))))
      (i32.const 0))

    (func (export "proc_exit") (param i32) (call $exit (i32.ne (local.get 0) (i32.const 0))))
    (func (export "sched_yield") (result i32) (i32.const 0))
    (func (export "args_sizes_get") (export "environ_sizes_get") (param i32 i32) (result i32)
      (call $store (local.get 0) (i64.const 0) (i32.const 4))
      (call $store (local.get 1) (i64.const 0) (i32.const 4))
      (i32.const 0))

    ;; These answer 8, which is EBADF.
    (func (export "fd_close") (export "fd_sync") (export "fd_datasync") (param i32) (result i32) (i32.const 8))
    (func (export "args_get") (export "environ_get") (export "fd_fdstat_get") (export "fd_fdstat_set_flags")
      (export "fd_filestat_get") (export "fd_prestat_get") (export "sock_shutdown")
      (param i32 i32) (result i32) (i32.const 8))
    (func (export "fd_prestat_dir_name") (export "path_create_directory") (export "path_remove_directory")
      (export "path_unlink_file") (export "sock_accept") (param i32 i32 i32) (result i32) (i32.const 8))
    (func (export "fd_read") (param i32 i32 i32 i32) (result i32) (i32.const 8))
    (func (export "path_symlink") (param i32 i32 i32 i32 i32) (result i32) (i32.const 8))
    (func (export "path_readlink") (export "path_rename") (param i32 i32 i32 i32 i32 i32) (result i32) (i32.const 8))
    (func (export "path_link") (param i32 i32 i32 i32 i32 i32 i32) (result i32) (i32.const 8))
    (func (export "fd_filestat_set_size") (param i32 i64) (result i32) (i32.const 8))
    (func (export "fd_fdstat_set_rights") (param i32 i64 i64) (result i32) (i32.const 8))
    (func (export "fd_seek") (param i32 i64 i32 i32) (result i32) (i32.const 8))
    (func (export "fd_pread") (export "fd_pwrite") (export "fd_readdir")
      (param i32 i32 i32 i64 i32) (result i32) (i32.const 8))
    (func (export "path_filestat_set_times") (param i32 i32 i32 i32 i64 i64 i32) (result i32) (i32.const 8))

    ;; These answer 44, which is ENOENT, so that a library can do without an optional file.
    (func (export "path_filestat_get") (param i32 i32 i32 i32 i32) (result i32) (i32.const 44))
    (func (export "path_open") (param i32 i32 i32 i32 i32 i64 i64 i32 i32) (result i32) (i32.const 44)))

  (core func $get-stdout (canon lower (func $stdout "get-stdout")))
  (core func $get-stderr (canon lower (func $stderr "get-stderr")))
  (core func $write
    (canon lower (func $streams "[method]output-stream.blocking-write-and-flush") (memory $memory)))
  (core func $exit (canon lower (func $exit "exit")))
  (core func $monotonic (canon lower (func $monotonic "now")))
  (core func $wall (canon lower (func $wall "now") (memory $memory)))
  (core func $subscribe (canon lower (func $monotonic "subscribe-duration")))
  (core func $block (canon lower (func $poll "[method]pollable.block")))
  (core func $unsubscribe (canon resource.drop $pollable))
  (core func $random (canon lower (func $random "get-random-u64")))
  (core func $seed (canon lower (func $seed "insecure-seed") (memory $memory)))
  (core instance $preview1 (instantiate $preview1
    (with "exchange" (instance $exchange))
    (with "wasi" (instance
      (export "stdout" (func $get-stdout)) (export "stderr" (func $get-stderr))
      (export "write" (func $write)) (export "exit" (func $exit))
      (export "monotonic" (func $monotonic)) (export "wall" (func $wall))
      (export "subscribe" (func $subscribe)) (export "block" (func $block))
      (export "unsubscribe" (func $unsubscribe)) (export "random" (func $random))
      (export "seed" (func $seed))))))

  ;; Go's module, with the imports of internal/host.

  (core func $log.write (canon lower (func $log "write") (memory $memory) (realloc $realloc)))
  (core func $config.get (canon lower (func $config "get") (memory $memory) (realloc $realloc)))
  (core func $kv.get (canon lower (func $kv "get") (memory $memory) (realloc $realloc)))
  (core func $kv.put (canon lower (func $kv "put") (memory $memory) (realloc $realloc)))
  (core func $kv.create (canon lower (func $kv "create") (memory $memory) (realloc $realloc)))
  (core func $kv.update (canon lower (func $kv "update") (memory $memory) (realloc $realloc)))
  (core func $kv.delete (canon lower (func $kv "delete") (memory $memory) (realloc $realloc)))
  (core func $http.send (canon lower (func $http "send") (memory $memory) (realloc $realloc)))
  (core func $state.get (canon lower (func $state "get") (memory $memory) (realloc $realloc)))
  (core func $state.set (canon lower (func $state "set") (memory $memory) (realloc $realloc)))
  (core func $timers.set (canon lower (func $timers "set") (memory $memory) (realloc $realloc)))
  (core func $timers.cancel (canon lower (func $timers "cancel") (memory $memory) (realloc $realloc)))
  (core func $sql.query (canon lower (func $sql "query") (memory $memory) (realloc $realloc)))
  (core func $requests.send (canon lower (func $requests "send") (memory $memory) (realloc $realloc)))
  (core instance $go (instantiate $go
    (with "wasi_snapshot_preview1" (instance $preview1))
    ;; Several of Go's packages import the same function, and `caddis wrap` numbers the repeats.
    (with "wasi_snapshot_preview1#2" (instance $preview1))
    (with "wasi_snapshot_preview1#3" (instance $preview1))
    (with "wasi_snapshot_preview1#4" (instance $preview1))
    (with "entropy" (instance $preview1))
    (with "exchange" (instance $exchange))
    (with "host" (instance
      (export "log.write" (func $log.write)) (export "config.get" (func $config.get))
      (export "kv.get" (func $kv.get)) (export "kv.put" (func $kv.put))
      (export "kv.create" (func $kv.create)) (export "kv.update" (func $kv.update))
      (export "kv.delete" (func $kv.delete)) (export "http.send" (func $http.send))
      (export "state.get" (func $state.get)) (export "state.set" (func $state.set))
      (export "timers.set" (func $timers.set)) (export "timers.cancel" (func $timers.cancel))
      (export "sql.query" (func $sql.query)) (export "requests.send" (func $requests.send))))))

  (core module $start
    (import "exchange" "memory" (memory $exchange 1))
    (import "exchange" "copies" (table 2 2 funcref))
    (import "go" "memory" (memory $go 0))
    (import "go" "_initialize" (func $initialize))
    (import "preview1" "run-clock" (func $run-clock))
    (func $from-go (param i32 i32 i32) (memory.copy $exchange $go (local.get 0) (local.get 1) (local.get 2)))
    (func $to-go (param i32 i32 i32) (memory.copy $go $exchange (local.get 0) (local.get 1) (local.get 2)))
    (elem (i32.const 0) $from-go $to-go)
    (func $start (call $initialize) (call $run-clock))
    (start $start))
  (core instance (instantiate $start
    (with "exchange" (instance $exchange)) (with "go" (instance $go)) (with "preview1" (instance $preview1))))

  (type $result (result (list $output) (error $failure)))
  (func $handle (param "message" $message) (result $result)
    (canon lift (core func $go "handle") (memory $memory) (realloc $realloc) (post-return $clear)))
  (func $handle-batch (param "messages" (list $message)) (result (list $result))
    (canon lift (core func $go "handle-batch") (memory $memory) (realloc $realloc) (post-return $clear)))
  (instance $handler (export "handle" (func $handle)))
  (instance $batch-handler (export "handle-batch" (func $handle-batch)))
  (export "caddis:handler/handler@0.1.1" (instance $handler))
  (export "caddis:handler/batch-handler@0.1.1" (instance $batch-handler)))
