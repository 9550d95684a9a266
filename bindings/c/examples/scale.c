/* Compiles a kernel, launches it, and checks the answer. From the repository's root:
 *
 *   cargo build -p mosaic-c
 *   cc bindings/c/examples/scale.c -Ibindings/c/include -Ltarget/debug -lmosaic_c -o scale
 *   LD_LIBRARY_PATH=target/debug ./scale
 */
#include <stdio.h>
#include <stdlib.h>

#include "mosaic.h"

enum { COUNT = 1024, THREADS = 256 };

static const char SOURCE[] =
    "gpu.module @kernels {\n"
    "  gpu.func @scale(%a: f32, %x: memref<?xf32>) kernel {\n"
    "    %i = gpu.global_id x\n"
    "    %old = memref.load %x[%i] : memref<?xf32>\n"
    "    %new = arith.mulf %a, %old : f32\n"
    "    memref.store %new, %x[%i] : memref<?xf32>\n"
    "    gpu.return\n"
    "  }\n"
    "}\n";

static void check(mosaic_status status) {
    if (status != MOSAIC_OK) {
        fprintf(stderr, "%s\n", mosaic_last_error());
        exit(1);
    }
}

int main(void) {
    mosaic_device *device;
    mosaic_stream *stream;
    check(mosaic_device_open(NULL, &device));
    check(mosaic_stream_create(device, &stream));

    /* These bytes are an artifact file. A program that stores them needs no compiler next time. */
    void *artifact;
    size_t size;
    mosaic_program *program;
    mosaic_kernel *kernel;
    check(mosaic_compile(device, "scale.mlir", SOURCE, sizeof SOURCE - 1, NULL, &artifact, &size));
    check(mosaic_program_load(device, artifact, size, &program));
    check(mosaic_program_kernel(program, "scale", &kernel));
    mosaic_free(artifact);

    float x[COUNT];
    for (int i = 0; i < COUNT; i++) x[i] = (float)i;
    mosaic_memory *memory;
    check(mosaic_memory_alloc(stream, sizeof x, &memory));
    check(mosaic_memory_write(stream, memory, 0, x, sizeof x));

    size_t shape[] = {COUNT};
    mosaic_value args[] = {mosaic_f32(2.5f), mosaic_tensor(MOSAIC_F32, mosaic_memory_address(memory), 1, shape)};
    mosaic_grid grid = {.blocks = {COUNT / THREADS, 1, 1}, .threads = {THREADS, 1, 1}};
    check(mosaic_kernel_launch(kernel, stream, &grid, args, 2));
    check(mosaic_memory_read(stream, x, memory, 0, sizeof x));

    int right = 0;
    for (int i = 0; i < COUNT; i++) right += x[i] == 2.5f * (float)i;
    printf("%d of %d elements are right\n", right, COUNT);

    mosaic_memory_free(memory);
    mosaic_kernel_free(kernel);
    mosaic_program_free(program);
    mosaic_stream_free(stream);
    mosaic_device_free(device);
    return right != COUNT;
}
