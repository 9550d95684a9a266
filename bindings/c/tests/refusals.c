/* Every mistake gives a status and a text, and the library goes on working. */
#include "expect.h"

static const char SOURCE[] =
    "gpu.module @m { gpu.func @k(%x: memref<?xf32>) kernel { gpu.return } }\n"
    "func.func @divide(%a: i32, %b: i32) -> i32 {\n"
    "  %c = arith.divsi %a, %b : i32\n"
    "  return %c : i32\n"
    "}\n";

int main(void) {
    EXPECT(*mosaic_last_error() == 0);
    mosaic_device *device = NULL;
    mosaic_stream *stream;
    INVALID(mosaic_device_open("tpu", &device), "tpu");
    EXPECT(device == NULL);
    INVALID(mosaic_device_open(NULL, NULL), "null");
    INVALID(mosaic_stream_create(NULL, &stream), "`device` is null");
    INVALID(mosaic_stream_synchronize(NULL), "`stream` is null");
    OK(mosaic_device_open(NULL, &device));
    OK(mosaic_stream_borrow(device, NULL, &stream));

    void *bytes;
    size_t size;
    mosaic_options options = MOSAIC_OPTIONS_INIT, blank = {0};
    FAILS(mosaic_compile(device, "bad.mlir", "what", 4, NULL, &bytes, &size), MOSAIC_ERROR_COMPILE_FAILED, "bad.mlir:1:");
    INVALID(mosaic_compile(device, "a.mlir", NULL, 4, NULL, &bytes, &size), "`source` is null");
    INVALID(mosaic_compile(device, "a.mlir", "", 0, &blank, &bytes, &size), "MOSAIC_OPTIONS_INIT");
    options.arch = "sm_1";
    INVALID(mosaic_compile(device, "a.mlir", "", 0, &options, &bytes, &size), "sm_1");
    options.arch = "sm_80";
    options.simulator = 1;
    options.passes = "cse,nonsense";
    FAILS(mosaic_compile(NULL, "a.mlir", SOURCE, sizeof SOURCE - 1, &options, &bytes, &size), MOSAIC_ERROR_COMPILE_FAILED, "nonsense");
    /* The options of a header that had no `passes` end before it. */
    options.struct_size = offsetof(mosaic_options, passes);
    OK(mosaic_compile(NULL, "a.mlir", SOURCE, sizeof SOURCE - 1, &options, &bytes, &size));

    mosaic_program *program;
    mosaic_kernel *kernel;
    FAILS(mosaic_program_load(device, bytes, size - 1, &program), MOSAIC_ERROR_INVALID_ARTIFACT, "damaged");
    OK(mosaic_program_load(device, bytes, size, &program));
    FAILS(mosaic_program_kernel(program, "absent", &kernel), 500, "m::k");
    INVALID(mosaic_program_kernel(program, NULL, &kernel), "`name` is null");
    OK(mosaic_program_kernel(program, "k", &kernel));

    mosaic_value numbers[] = {mosaic_scalar(MOSAIC_I32, -12), mosaic_scalar(MOSAIC_I32, 0)}, result;
    FAILS(mosaic_program_call(program, "divide", stream, numbers, 2, &result, 1), MOSAIC_ERROR_CHECK_FAILED, "a.mlir:3:");
    INVALID(mosaic_program_call(program, "divide", stream, numbers, 2, NULL, 0), "has 1 results");
    numbers[1].as.i32 = 4;
    OK(mosaic_program_call(program, "divide", stream, numbers, 2, &result, 1));
    EXPECT(result.dtype == MOSAIC_I32 && result.rank == MOSAIC_SCALAR && result.as.i32 == -3);
    mosaic_program_free(program);

    mosaic_memory *memory;
    EXPECT(mosaic_memory_alloc(stream, SIZE_MAX, &memory) != MOSAIC_OK);
    OK(mosaic_memory_alloc(stream, 8, &memory));
    INVALID(mosaic_memory_write(stream, memory, 5, "1234", 4), "do not fit");
    INVALID(mosaic_memory_read(stream, &size, memory, SIZE_MAX, 2), "do not fit");
    INVALID(mosaic_memory_read(stream, NULL, memory, 0, 2), "`to` is null");

    mosaic_grid grid = {.blocks = {1, 1, 1}, .threads = {1, 1, 1}};
    mosaic_value x = mosaic_tensor(0, mosaic_memory_address(memory), 1, NULL);
    INVALID(mosaic_kernel_launch(kernel, stream, &grid, &x, 1), "not an element type");
    x.dtype = MOSAIC_F64;
    INVALID(mosaic_kernel_launch(kernel, stream, &grid, &x, 1), "argument 0: its shape is null");
    x.shape = (size_t[]){1};
    INVALID(mosaic_kernel_launch(kernel, stream, &grid, &x, 1), "got f64");
    x.dtype = MOSAIC_F32;
    INVALID(mosaic_kernel_launch(kernel, stream, NULL, &x, 1), "`grid` is null");
    INVALID(mosaic_kernel_launch(kernel, stream, &grid, NULL, 0), "takes 1 arguments");
    OK(mosaic_kernel_launch(kernel, stream, &grid, &x, 1));
    OK(mosaic_stream_synchronize(stream));

    mosaic_free(bytes);
    mosaic_device_free(device);
    mosaic_stream_free(stream);
    mosaic_kernel_free(kernel);
    mosaic_memory_free(memory);
    mosaic_memory_free(NULL);
    puts("passed");
}
