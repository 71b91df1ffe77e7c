// ONNX Runtime sessions for a device without Python. It answers the messages that agent.py defines.
// No header is included, because no Android SDK is needed to build it. 64-bit, little-endian targets only.

typedef long long i64;
typedef unsigned long size_t;
typedef struct { i64 size; char *bytes; } Part;
typedef struct { i64 count; Part *parts; } Message;

long read(int, void *, size_t), write(int, const void *, size_t), lseek(int, long, int);
int open(const char *, int, ...), close(int), unlink(const char *), dup(int), dup2(int, int);
int clock_gettime(int, i64 *), strcmp(const char *, const char *);
void *calloc(size_t, size_t), *realloc(void *, size_t), free(void *), _exit(int);
void *memcpy(void *, const void *, size_t), *dlopen(const char *, int), *dlsym(void *, const char *);
size_t strlen(const char *);
char *dlerror(void), *strstr(const char *, const char *);

// Positions in OrtApi, which ONNX Runtime never reorders.
enum {
  GetErrorMessage = 2, CreateEnv = 3, DisableTelemetryEvents = 6, CreateSessionFromArray = 8, Run = 9,
  CreateSessionOptions = 10, EnableProfiling = 14, SetIntraOpNumThreads = 24, SessionGetOutputCount = 31,
  SessionGetOutputName = 37, CreateTensorWithDataAsOrtValue = 49, IsTensor = 50, GetTensorMutableData = 51,
  GetTensorElementType = 60, GetDimensionsCount = 61, GetDimensions = 62, GetTensorShapeElementCount = 64,
  GetTensorTypeAndShape = 65, CreateCpuMemoryInfo = 69, AllocatorFree = 76, GetAllocatorWithDefaultOptions = 78,
  ReleaseSession = 95, ReleaseValue = 96, ReleaseTensorTypeAndShapeInfo = 99, ReleaseSessionOptions = 100,
  SessionEndProfiling = 110, AddSessionConfigEntry = 130, SessionOptionsAppendExecutionProvider = 216,
};
enum { API_VERSION = 12, FATAL_ONLY = 4, SLOTS = 64, MIN_ROUNDS = 3, OUT_OF_MEMORY = 137 };
enum { WALL = 1, PROCESSOR = 2 };  // Clocks.
static const int ELEMENT_SIZES[] = {0, 4, 1, 1, 2, 2, 4, 8, 0, 1, 2, 8, 4, 8};

// Every argument is an integer or a pointer, so one signature serves the whole table.
typedef void *(*Function)(i64, i64, i64, i64, i64, i64, i64, i64);
#define CALL(name, a, b, c, d, e, f, g, h, ...) \
  api[name]((i64)(a), (i64)(b), (i64)(c), (i64)(d), (i64)(e), (i64)(f), (i64)(g), (i64)(h))
#define ORT(...) CALL(__VA_ARGS__, 0, 0, 0, 0, 0, 0, 0, 0)
#define TRY(...) do { void *status = ORT(__VA_ARGS__); if (status) return ORT(GetErrorMessage, status); } while (0)

typedef struct {
  void *session, **inputs, **outputs;
  char **input_names, **output_names;
  size_t input_count, output_count;
  Message feed;  // The inputs point into it.
} Slot;

static Function *api;
static void *library, *environment, *allocator, *memory;
static i64 threads;
static char provider[64];
static Slot slots[SLOTS];
static Part models[SLOTS];
static Message request, reply;

static void *checked(void *block) {
  if (!block) _exit(OUT_OF_MEMORY);
  return block;
}

static void *zeros(size_t size) { return checked(calloc(size + 1, 1)); }

static void transfer(int file, void *bytes, i64 size, int writing) {
  for (i64 done = 0, step; done < size; done += step) {
    step = writing ? write(file, (char *)bytes + done, size - done) : read(file, (char *)bytes + done, size - done);
    if (step <= 0) _exit(0);
  }
}

static char *add(const void *bytes, i64 size) {
  reply.parts = checked(realloc(reply.parts, (reply.count + 1) * sizeof(Part)));
  Part part = reply.parts[reply.count++] = (Part){size, zeros(size)};
  if (bytes) memcpy(part.bytes, bytes, size);
  return part.bytes;
}

static void discard(Message *message) {
  for (i64 i = 0; i < message->count; i++) free(message->parts[i].bytes);
  free(message->parts);
  *message = (Message){0, 0};
}

static i64 now(int clock) {
  i64 time[2];
  clock_gettime(clock, time);
  return time[0] * 1000000000 + time[1];
}

static const char *start(const char *name) {
  library = dlopen("./libonnxruntime.so", 2);
  if (!library) return dlerror();
  Function *(*get_base)(void) = dlsym(library, "OrtGetApiBase");
  if (!get_base || !(api = get_base()[0](API_VERSION, 0, 0, 0, 0, 0, 0, 0))) return "not ONNX Runtime 1.12 or later";
  TRY(CreateEnv, FATAL_ONLY, "compressnas", &environment);
  TRY(DisableTelemetryEvents, environment);
  TRY(GetAllocatorWithDefaultOptions, &allocator);
  TRY(CreateCpuMemoryInfo, 0, 0, &memory);
  const char *suffix = strstr(name, "ExecutionProvider");
  for (int i = 0; name[i] && name + i != suffix && i < 63; i++) provider[i] = name[i] >= 'a' ? name[i] - 32 : name[i];
  const char *version = get_base()[1](0, 0, 0, 0, 0, 0, 0, 0);
  add(version, strlen(version));
  return 0;
}

static void release(void **values, size_t count) {
  for (size_t i = 0; i < count; i++) ORT(ReleaseValue, values[i]), values[i] = 0;
}

static void drop_feed(Slot *slot) {
  release(slot->inputs, slot->input_count);
  free(slot->inputs), free(slot->input_names), discard(&slot->feed);
  slot->inputs = 0, slot->input_names = 0, slot->input_count = 0;
}

static const char *close_slot(Slot *slot) {
  drop_feed(slot);
  release(slot->outputs, slot->output_count);
  for (size_t i = 0; i < slot->output_count; i++) ORT(AllocatorFree, allocator, slot->output_names[i]);
  free(slot->outputs), free(slot->output_names), ORT(ReleaseSession, slot->session);
  slot->outputs = 0, slot->output_names = 0, slot->output_count = 0, slot->session = 0;
  return 0;
}

static const char *add_provider(void *options) {
  if (!strcmp(provider, "NNAPI")) {  // The call that takes a name does not know this one.
    void *(*add_nnapi)(void *, unsigned) = dlsym(library, "OrtSessionOptionsAppendExecutionProvider_Nnapi");
    if (!add_nnapi) return "its ONNX Runtime was built without NNAPI; use the CPU or XnnpackExecutionProvider";
    void *status = add_nnapi(options, 0);
    return status ? ORT(GetErrorMessage, status) : 0;
  }
  if (strcmp(provider, "CPU")) TRY(SessionOptionsAppendExecutionProvider, options, provider);
  return 0;
}

static const char *open_slot(Slot *slot, Part model, i64 profiled) {
  void *options;
  close_slot(slot);
  TRY(CreateSessionOptions, &options);
  TRY(SetIntraOpNumThreads, options, threads);
  TRY(AddSessionConfigEntry, options, "session.force_spinning_stop", "1");
  if (profiled) TRY(EnableProfiling, options, "profile");
  const char *error = add_provider(options);
  if (error) return error;
  TRY(CreateSessionFromArray, environment, model.bytes, model.size, options, &slot->session);
  ORT(ReleaseSessionOptions, options);
  TRY(SessionGetOutputCount, slot->session, &slot->output_count);
  slot->outputs = zeros(8 * slot->output_count), slot->output_names = zeros(8 * slot->output_count);
  for (size_t i = 0; i < slot->output_count; i++)
    TRY(SessionGetOutputName, slot->session, i, allocator, &slot->output_names[i]);
  return 0;
}

static const char *infer(Slot *slot) {
  release(slot->outputs, slot->output_count);
  TRY(Run, slot->session, 0, slot->input_names, slot->inputs, slot->input_count, slot->output_names,
      slot->output_count, slot->outputs);
  return 0;
}

static const char *add_tensor(void *value) {
  int is_tensor, type = 0;
  size_t rank = 0, elements = 0;
  void *shape = 0, *content = 0;
  TRY(IsTensor, value, &is_tensor);
  if (is_tensor) {
    TRY(GetTensorTypeAndShape, value, &shape);
    TRY(GetTensorElementType, shape, &type);
  }
  if (type > 13 || !ELEMENT_SIZES[type]) type = 0;
  if (type) {
    TRY(GetDimensionsCount, shape, &rank);
    TRY(GetTensorShapeElementCount, shape, &elements);
    TRY(GetTensorMutableData, value, &content);
  }
  i64 *header = (i64 *)add(0, 8 * (1 + rank));
  header[0] = type;
  if (type) TRY(GetDimensions, shape, header + 1, rank);
  add(content, elements * ELEMENT_SIZES[type]);
  ORT(ReleaseTensorTypeAndShapeInfo, shape);
  return 0;
}

static const char *run(Slot *slot) {
  drop_feed(slot);
  slot->feed = request, request = (Message){0, 0};
  slot->input_count = (slot->feed.count - 2) / 3;
  slot->inputs = zeros(8 * slot->input_count), slot->input_names = zeros(8 * slot->input_count);
  for (size_t i = 0; i < slot->input_count; i++) {
    Part *tensor = slot->feed.parts + 2 + 3 * i;
    i64 *header = (i64 *)tensor[1].bytes;
    slot->input_names[i] = tensor[0].bytes;
    TRY(CreateTensorWithDataAsOrtValue, memory, tensor[2].bytes, tensor[2].size, header + 1, tensor[1].size / 8 - 1, header[0],
        &slot->inputs[i]);
  }
  const char *error = infer(slot);
  for (size_t i = 0; !error && i < slot->output_count; i++) error = add_tensor(slot->outputs[i]);
  return error;
}

static const char *rounds(i64 nanoseconds, i64 *turns, i64 count) {
  i64 *times = 0, taken = 0, deadline = now(WALL) + nanoseconds;
  const char *error = 0;
  while (!error && (taken < 2 * MIN_ROUNDS * count || now(WALL) < deadline)) {
    times = checked(realloc(times, 8 * (taken + 2 * count)));
    for (i64 i = 0; i < count && !error; i++) {
      if (count > 1) infer(slots + turns[i]);
      i64 used = now(PROCESSOR), began = now(WALL);
      error = infer(slots + turns[i]);
      times[taken++] = now(WALL) - began;
      times[taken++] = now(PROCESSOR) - used;
    }
  }
  add(times, 8 * taken);
  free(times);
  return error;
}

static const char *end_profile(Slot *slot) {
  char *path;
  TRY(SessionEndProfiling, slot->session, allocator, &path);
  int file = open(path, 0);
  i64 size = lseek(file, 0, 2);
  if (size <= 0) return "the profile could not be written: No space left on device";
  lseek(file, 0, 0);
  transfer(file, add(0, size), size, 0);
  close(file), unlink(path), ORT(AllocatorFree, allocator, path);
  return 0;
}

static const char *answer(void) {
  const char *method = request.parts[0].bytes;
  i64 *numbers = (i64 *)request.parts[1].bytes;
  if (!strcmp(method, "start")) return threads = numbers[0], start(request.parts[2].bytes);
  if (!strcmp(method, "rounds")) return rounds(numbers[0], numbers + 1, request.parts[1].size / 8 - 1);
  if (numbers[0] >= SLOTS) return "too many models at once";
  Slot *slot = slots + numbers[0];
  if (!strcmp(method, "open")) return open_slot(slot, models[numbers[1]], numbers[2]);
  if (!strcmp(method, "run")) return run(slot);
  if (!strcmp(method, "end_profile")) return end_profile(slot);
  if (!strcmp(method, "close")) return close_slot(slot);
  free(models[numbers[0]].bytes);
  models[numbers[0]] = request.parts[--request.count];
  return 0;
}

int main(void) {
  int replies = dup(1);
  dup2(2, 1);
  for (;;) {
    transfer(0, &request.count, 8, 0);
    request.parts = zeros(request.count * sizeof(Part));
    for (Part *part = request.parts; part < request.parts + request.count; part++) {
      transfer(0, &part->size, 8, 0);
      transfer(0, part->bytes = zeros(part->size), part->size, 0);
    }
    add(0, 0);
    const char *error = answer();
    if (error) discard(&reply), add(error, strlen(error));
    transfer(replies, &reply.count, 8, 1);
    for (Part *part = reply.parts; part < reply.parts + reply.count; part++) {
      transfer(replies, &part->size, 8, 1);
      transfer(replies, part->bytes, part->size, 1);
    }
    discard(&request), discard(&reply);
  }
}

#ifdef BIONIC  // What the SDK's start-up object would do.
void __libc_init(void *arguments, void *at_exit, int (*main)(void), void *constructors);
__attribute__((used)) static void begin(void *arguments) {
  static void *none[8];
  __libc_init(arguments, 0, main, none);
}
#ifdef __aarch64__
__asm__(".globl _start\n_start: mov x29, #0\n mov x30, #0\n mov x0, sp\n b begin");
#else
__asm__(".globl _start\n_start: xor %ebp, %ebp\n mov %rsp, %rdi\n and $-16, %rsp\n call begin");
#endif
#endif
