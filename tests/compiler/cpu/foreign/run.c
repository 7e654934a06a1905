/* Stands in for XLA and for another platform's C library. It maps what link.py linked at the same
 * addresses, calls each handler through XLA's own header, and writes the results to stdout.
 * With -DWINDOWS, every call in and out follows Microsoft's convention. */

#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "xla/ffi/api/c_api.h"

#ifdef WINDOWS
#define ABI __attribute__((ms_abi))
#else
#define ABI
#endif

enum { SLOT = 16, THREADS = 3, STACK_BYTES = 256 << 10 };

static void fail(const char *what, const char *detail) {
  fprintf(stderr, "%s%s\n", what, detail);
  exit(1);
}

/* Functions of C99, which glibc, Apple's libSystem and Microsoft's UCRT all export. */
#define UNARY(X)                                                                              \
  X(sin) X(cos) X(tan) X(asin) X(acos) X(atan) X(sinh) X(cosh) X(tanh) X(asinh) X(acosh)      \
  X(atanh) X(exp) X(exp2) X(expm1) X(log) X(log1p) X(cbrt) X(erf) X(erfc) X(floor) X(ceil) X(rint)
#define BINARY(X) X(atan2) X(pow) X(fmod) X(nextafter)
#define WRAP_BINARY(name)                                                  \
  static ABI double call_##name(double x, double y) { return name(x, y); } \
  static ABI float call_##name##f(float x, float y) { return name##f(x, y); }
#define WRAP_UNARY(name)                                      \
  static ABI double call_##name(double x) { return name(x); } \
  static ABI float call_##name##f(float x) { return name##f(x); }
UNARY(WRAP_UNARY)
BINARY(WRAP_BINARY)
static ABI void *call_malloc(size_t size) { return malloc(size); }
static ABI void call_free(void *memory) { free(memory); }
static ABI void *call_memcpy(void *to, void *from, size_t size) { return memcpy(to, from, size); }
static ABI int call_yield(void) { return sched_yield(); }
#ifdef WINDOWS
__attribute__((naked)) static void call_chkstk(void) { __asm__("ret"); } /* Linux needs no probes */
#endif

#define ENTRIES(name) {#name, call_##name}, {#name "f", call_##name##f},
static const struct {
  const char *name;
  void *function;
} library[] = {
    UNARY(ENTRIES) BINARY(ENTRIES)
    {"malloc", call_malloc},
    {"free", call_free},
    {"memcpy", call_memcpy},
#ifdef WINDOWS
    {"SwitchToThread", call_yield},
    {"__chkstk", call_chkstk},
#else
    {"sched_yield", call_yield},
    {"madvise", madvise},
#endif
    {NULL, NULL},
};

static uint64_t word(void) {
  uint64_t value;
  if (fread(&value, sizeof value, 1, stdin) != 1) fail("the input ends early", "");
  return value;
}

static char *bytes(uint64_t size) {
  char *data = calloc(size + 1, 1);
  if (fread(data, 1, size, stdin) != size) fail("the input ends early", "");
  return data;
}

static void map_code(uint64_t address, const void *code, uint64_t size) {
  int access = PROT_READ | PROT_WRITE | PROT_EXEC;
  char *place = mmap((void *)address, size, access, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (place != (void *)address) fail("an address is taken", "");
  memcpy(place, code, size);
  __builtin___clear_cache(place, place + size);
}

static void map_library(void) {
#ifdef __aarch64__
  const uint64_t jump = 0xd61f020058000050; /* ldr x16, .+8; br x16 */
#else
  const uint64_t jump = 0x0000000225ff; /* jmp *2(%rip) */
#endif
  uint64_t address = word(), count = word(), slots[count][SLOT / 8];
  for (uint64_t k = 0; k < count; k++) {
    char *name = bytes(word());
    int found = 0;
    while (library[found].name && strcmp(library[found].name, name)) found++;
    if (!library[found].name) fail("this platform has no function ", name);
    slots[k][0] = jump;
    slots[k][1] = (uint64_t)library[found].function;
    fprintf(stderr, "import %s\n", name);
  }
  map_code(address, slots, sizeof slots);
}

static ABI void *count_threads(XLA_FFI_ThreadPool_NumThreads_Args *args) {
  *args->num_threads = THREADS;
  return NULL;
}

static void *run_task(void *copy) {
  XLA_FFI_ThreadPool_Schedule_Args *args = copy;
  ((ABI void (*)(void *))args->task)(args->data);
  return NULL;
}

static ABI void *schedule(XLA_FFI_ThreadPool_Schedule_Args *args) {
  pthread_t thread;
  pthread_attr_t small_stack; /* half of what a thread gets on macOS */
  pthread_attr_init(&small_stack);
  pthread_attr_setstacksize(&small_stack, STACK_BYTES);
  void *copy = memcpy(malloc(sizeof *args), args, sizeof *args);
  if (pthread_create(&thread, &small_stack, run_task, copy)) fail("no thread", "");
  fprintf(stderr, "helper\n");
  return NULL;
}

static void check_version(ABI void *(*handler)(XLA_FFI_CallFrame *)) {
  XLA_FFI_Metadata metadata = {.api_version = {.major_version = -1}};
  XLA_FFI_Metadata_Extension extension = {{.type = XLA_FFI_Extension_Metadata}, &metadata};
  XLA_FFI_CallFrame frame = {.extension_start = &extension.extension_base};
  if (handler(&frame) || metadata.api_version.major_version != XLA_FFI_API_MAJOR)
    fail("a handler gave no version", "");
}

static void call(ABI void *(*handler)(XLA_FFI_CallFrame *)) {
  int64_t rows = word(), arguments = word(), results = word(), count = arguments + results;
  XLA_FFI_Buffer buffers[count];
  void *pointers[count];
  uint64_t sizes[count];
  for (int k = 0; k < count; k++) {
    sizes[k] = word();
    void *data = k < arguments ? bytes(sizes[k]) : malloc(sizes[k]);
    buffers[k] = (XLA_FFI_Buffer){.data = data, .rank = 1, .dims = &rows};
    pointers[k] = &buffers[k];
  }
  XLA_FFI_Api api = {.XLA_FFI_ThreadPool_Schedule = (void *)schedule,
                     .XLA_FFI_ThreadPool_NumThreads = (void *)count_threads};
  XLA_FFI_CallFrame frame = {.api = &api,
                             .stage = XLA_FFI_ExecutionStage_EXECUTE,
                             .args = {.size = arguments, .args = pointers},
                             .rets = {.size = results, .rets = pointers + arguments}};
  if (handler(&frame)) fail("a handler failed", "");
  for (int k = arguments; k < count; k++) fwrite(buffers[k].data, 1, sizes[k], stdout);
}

int main(void) {
  map_library();
  for (uint64_t images = word(); images; images--) {
    uint64_t address = word(), size = word();
    map_code(address, bytes(size), size);
  }
  uint64_t count = word();
  void **handlers = (void **)bytes(count * sizeof(void *));
  for (uint64_t k = 0; k < count; k++) {
    check_version(handlers[k]);
    call(handlers[k]);
  }
  return 0;
}
