/* Mosaic's C interface. Link with -lmosaic_c.
 *
 * A function that can fail gives a status, and writes its outputs only on success. None aborts. A null pointer is an
 * error unless its comment allows one, and the functions that free ignore it. Any thread may use any handle. Handles
 * keep alive what they were made from, so they may be freed in any order. */
#ifndef MOSAIC_H
#define MOSAIC_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The library's version, such as "0.1.0". Later versions keep all that this header declares. */
const char *mosaic_version(void);

/* ---- Errors ---- */

/* Zero, a CUresult, or one of these. */
typedef int32_t mosaic_status;
enum {
    MOSAIC_OK = 0,
    MOSAIC_ERROR_NO_DRIVER = 10000,
    MOSAIC_ERROR_INVALID_ARGUMENT = 10001,
    MOSAIC_ERROR_CHECK_FAILED = 10002,
    MOSAIC_ERROR_INVALID_ARTIFACT = 10003,
    MOSAIC_ERROR_HOST_OUT_OF_MEMORY = 10004,
    MOSAIC_ERROR_OUTPUT_FAILED = 10005,
    MOSAIC_ERROR_PANIC = 10006,
    MOSAIC_ERROR_COMPILE_FAILED = 10007,
    MOSAIC_ERROR_INTERRUPTED = 10008,
    MOSAIC_ERROR_CUSTOM_CALL_FAILED = 10020,
    MOSAIC_ERROR_NO_PROFILER = 10030,
    MOSAIC_ERROR_PROFILER_BUSY = 10031,
    MOSAIC_ERROR_DATA_RACE = 10100,
    MOSAIC_ERROR_DEADLOCK = 10101,
    MOSAIC_ERROR_UNINITIALIZED_READ = 10102
};

/* The text of this thread's last failure, or "". It lasts until the thread's next failure. */
const char *mosaic_last_error(void);

/* ---- Devices, streams and memory ---- */

typedef struct mosaic_device mosaic_device;
typedef struct mosaic_stream mosaic_stream;
typedef struct mosaic_memory mosaic_memory;

/* `choice` is "auto", "cuda", "cuda:N" or "sim". Null takes MOSAIC_DEVICE, or else "auto". A GPU is opened in its
 * primary context, which the CUDA runtime uses too. */
mosaic_status mosaic_device_open(const char *choice, mosaic_device **device);
void mosaic_device_free(mosaic_device *device);

mosaic_status mosaic_stream_create(mosaic_device *device, mosaic_stream **stream);
/* Works on a CUstream or cudaStream_t, which must outlive the handle. Null is CUDA's default stream. */
mosaic_status mosaic_stream_borrow(mosaic_device *device, void *cuda_stream, mosaic_stream **stream);
/* Waits for its work, and reports the first check that failed in a kernel. */
mosaic_status mosaic_stream_synchronize(mosaic_stream *stream);
void mosaic_stream_free(mosaic_stream *stream);

/* Zeros in device memory, filled in the stream's order. */
mosaic_status mosaic_memory_alloc(mosaic_stream *stream, size_t size, mosaic_memory **memory);
/* Zeros in pinned host memory, which both the host and kernels can use. */
mosaic_status mosaic_memory_alloc_pinned(mosaic_stream *stream, size_t size, mosaic_memory **memory);
/* Its first byte, or null for null. */
void *mosaic_memory_address(mosaic_memory *memory);
/* These copy in the stream's order, and wait as mosaic_stream_synchronize does. */
mosaic_status mosaic_memory_write(mosaic_stream *stream, mosaic_memory *to, size_t offset, const void *from, size_t size);
mosaic_status mosaic_memory_read(mosaic_stream *stream, void *to, mosaic_memory *from, size_t offset, size_t size);
/* Waits for the work that was submitted. */
void mosaic_memory_free(mosaic_memory *memory);

/* Frees the bytes of an artifact, or the `data` of a tensor that an entry returned. */
void mosaic_free(void *bytes);

/* ---- Values ---- */

enum {
    MOSAIC_BOOL = 1, MOSAIC_I8, MOSAIC_I16, MOSAIC_I32, MOSAIC_I64, MOSAIC_U8, MOSAIC_U16, MOSAIC_U32, MOSAIC_U64,
    MOSAIC_F8E4M3, MOSAIC_F8E5M2, MOSAIC_F16, MOSAIC_BF16, MOSAIC_F32, MOSAIC_F64
};
enum { MOSAIC_SCALAR = -1 };

/* A number or a tensor. An `index` is a MOSAIC_I64, and a bare pointer takes a tensor or a MOSAIC_U64. */
typedef struct mosaic_value {
    int32_t dtype;
    int32_t rank; /* MOSAIC_SCALAR for a number */
    union {
        uint64_t bits; /* a number is in the low bits */
        int32_t i32;
        int64_t i64;
        float f32;
        double f64;
        void *data; /* a tensor's first element, in any memory that the device can reach */
    } as;
    const size_t *shape;
    const ptrdiff_t *strides; /* in elements; null for row-major with no gaps */
} mosaic_value;

static inline mosaic_value mosaic_scalar(int32_t dtype, uint64_t bits) {
    mosaic_value value = {dtype, MOSAIC_SCALAR, {bits}, NULL, NULL};
    return value;
}

static inline mosaic_value mosaic_f32(float number) {
    mosaic_value value = mosaic_scalar(MOSAIC_F32, 0);
    memcpy(&value.as, &number, sizeof number);
    return value;
}

static inline mosaic_value mosaic_f64(double number) {
    mosaic_value value = mosaic_scalar(MOSAIC_F64, 0);
    memcpy(&value.as, &number, sizeof number);
    return value;
}

static inline mosaic_value mosaic_tensor(int32_t dtype, void *data, int32_t rank, const size_t *shape) {
    mosaic_value value = {dtype, rank, {(uintptr_t)data}, shape, NULL};
    return value;
}

/* ---- Compiling ---- */

/* Start from MOSAIC_OPTIONS_INIT. Later releases add fields only at the end. */
typedef struct mosaic_options {
    size_t struct_size;
    const char *arch;  /* such as "sm_80"; null for the device's, or "sm_90a" with no device */
    int32_t opt_level; /* 0 to 3 */
    int32_t fast_math;
    int32_t line_info;
    int32_t simulator; /* add the simulator's code, even if the device is not one */
    void (*on_warning)(void *context, const char *text); /* null for standard error; it must return */
    void *context;
    /* If either is not zero, the compile is stopped at that limit. */
    uint64_t time_limit_ms;
    uint64_t memory_limit_bytes;
    const char *passes; /* upstream's pipeline, or the text of a transform script, to run first; or null */
} mosaic_options;
#define MOSAIC_OPTIONS_INIT {sizeof(mosaic_options), NULL, 3, 0, 0, 0, NULL, NULL, 0, 0, NULL}

/* Compiles MLIR text or bytecode, through the cache, to the bytes of an artifact file. `name` is for messages. `device`
 * and `options` may be null. A library without the compiler gives CUDA_ERROR_NOT_SUPPORTED (801). */
mosaic_status mosaic_compile(mosaic_device *device, const char *name, const void *source, size_t source_size,
                             const mosaic_options *options, void **artifact, size_t *artifact_size);

/* ---- Running ---- */

typedef struct mosaic_program mosaic_program;
typedef struct mosaic_kernel mosaic_kernel;

/* Loads the architecture of an artifact file that suits the device best. The bytes are not needed afterwards. */
mosaic_status mosaic_program_load(mosaic_device *device, const void *artifact, size_t size, mosaic_program **program);
void mosaic_program_free(mosaic_program *program);

/* Write "module::name" where several modules have the name. */
mosaic_status mosaic_program_kernel(mosaic_program *program, const char *name, mosaic_kernel **kernel);
void mosaic_kernel_free(mosaic_kernel *kernel);

enum { MOSAIC_LAUNCH_COOPERATIVE = 1, MOSAIC_LAUNCH_PROGRAMMATIC = 2 };

typedef struct mosaic_grid {
    size_t blocks[3];
    size_t threads[3];
    size_t cluster[3]; /* all zero for none, or for the kernel's own */
    size_t shared_bytes;
    uint64_t flags;
} mosaic_grid;

/* Checks the arguments against the parameters and submits the kernel, without waiting. */
mosaic_status mosaic_kernel_launch(mosaic_kernel *kernel, mosaic_stream *stream, const mosaic_grid *grid,
                                   const mosaic_value *args, size_t arg_count);

/* Calls a host function. A tensor that its host code reads or writes itself must be pinned. A tensor that it returns
 * is a row-major copy in host memory: mosaic_free(result.as.data) frees that, and its shape. Its kernels may still be
 * running when it returns. */
mosaic_status mosaic_program_call(mosaic_program *program, const char *entry, mosaic_stream *stream,
                                  const mosaic_value *args, size_t arg_count, mosaic_value *results, size_t result_count);

/* The same, but tensors stay on the device, so a function on tensors neither copies nor waits, and can be captured. For
 * each tensor among the results, the caller sets `results[i]` to row-major memory of its type and shape, which overlaps
 * no other tensor of the call. The call sets those that are numbers. */
mosaic_status mosaic_program_call_into(mosaic_program *program, const char *entry, mosaic_stream *stream,
                                       const mosaic_value *args, size_t arg_count, mosaic_value *results,
                                       size_t result_count);

/* Is told the type and the shape of the result at `position`, and sets `tensor->as.data` to memory for it, which is
 * aligned for its elements. Any status but MOSAIC_OK ends the call with that status. It must return. */
typedef mosaic_status (*mosaic_placer)(void *context, size_t position, mosaic_value *tensor);

/* Like mosaic_program_call_into, for shapes that are not known beforehand. `place` is called once for each tensor among
 * the results, and `results[i]` is neither read nor set for those. */
mosaic_status mosaic_program_call_placing(mosaic_program *program, const char *entry, mosaic_stream *stream,
                                          const mosaic_value *args, size_t arg_count, mosaic_placer place, void *context,
                                          mosaic_value *results, size_t result_count);

/* ---- Operators ---- */

typedef struct mosaic_operators mosaic_operators;

/* Opens the kernel library if `path` is null, and otherwise a crate of operators, which stays loaded. The handle keeps the
 * kernels and the plans of its calls. A library without the compiler gives CUDA_ERROR_NOT_SUPPORTED (801). */
mosaic_status mosaic_operators_open(mosaic_device *device, const char *path, mosaic_operators **operators);
void mosaic_operators_free(mosaic_operators *operators);

/* An argument or a result. A choice is `text`, and an element type is that of any scalar. */
typedef struct mosaic_argument {
    const char *name;
    mosaic_value value;
    const char *text; /* null, or else `value` is ignored */
} mosaic_argument;

/* Checks a call and submits it, without waiting. The caller gives the results' memory among `arguments`, in any order.
 * The first call that needs a kernel compiles it. */
mosaic_status mosaic_operators_call(mosaic_operators *operators, const char *name, mosaic_stream *stream,
                                    const mosaic_argument *arguments, size_t count);

/* ---- XLA ---- */

/* Gives the XLA_FFI_Handler * that launches kernels on a platform ("gpu", "cuda", "cpu", in any case), and the name
 * under which XLA must be given it. Register it for the stages instantiate, initialize and execute. It declares itself
 * compatible with command buffers, unless it is `blocking`: that one can also take a scalar from an operand, and call
 * a host function that waits. */
mosaic_status mosaic_xla_handler(const char *platform, int32_t blocking, void **handler, const char **xla_platform);

/* ---- Compiled entries ----
 *
 * `mosaic-cli compile --emit object` makes a C function of each entry. It takes a stream, the arguments, and a pointer
 * for each result, and behaves as mosaic_program_call does. The first call on a device loads the program, which stays
 * until the device and its streams are freed. With a null stream, it runs on a stream of the library's own, on the
 * device that mosaic_device_open(NULL) would choose, and waits for its kernels.
 *
 * Those functions call this one, and nothing else should. `frame` holds rdi, rsi, rdx, rcx, r8, r9, xmm0 to xmm7, two
 * unused words, and the arguments that were passed on the stack. */
mosaic_status mosaic_thunk_call(const void *artifact, size_t size, uint32_t entry, const uint64_t *frame);

#ifdef __cplusplus
}
#endif

#endif
