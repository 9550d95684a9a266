// What CUDA C++ programs are made of. Each kernel writes one number for each thread.

#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cuda/barrier>
#include <cuda/std/cassert>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <mma.h>

namespace cg = cooperative_groups;

#define KERNEL(name) extern "C" __global__ void name(const float *x, double *y)
#define T int(blockIdx.x * blockDim.x + threadIdx.x)

__device__ __noinline__ int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }

KERNEL(recursion) { y[T] = fibonacci(T % 12); }

struct Shape {
    __device__ virtual int area(int size) const = 0;
};
struct Square : Shape {
    __device__ int area(int size) const override { return size * size; }
};
struct Strip : Shape {
    char height = 3;
    __device__ int area(int size) const override { return size * height; }
};

__device__ __noinline__ int measure(const Shape &shape, int size) { return shape.area(size); }

KERNEL(virtual_calls) {
    Shape *shape = T % 2 ? (Shape *)new Square : new Strip;
    y[T] = measure(*shape, T);
    free(shape);
}

struct Record {
    short items[5];
    double weight;
};

__device__ __noinline__ Record bump(Record record, int at) {
    record.items[at] += 100;
    return record;
}

KERNEL(structs_by_value) {
    Record record = bump({{1, 2, 3, 4, 5}, 0.5}, T % 5);
    y[T] = record.items[T % 3] * record.weight;
}

__constant__ int primes[6] = {2, 3, 5, 7, 11};
__device__ float halves[2][2] = {{0.5f, 1.5f}, {2.5f}};
__device__ const char *words[2] = {"odd", "even"};
__device__ float *second = &halves[1][0];

KERNEL(variables) { y[T] = primes[T % 6] + halves[T % 2][T / 2 % 2] + words[T % 2][1] + *second; }

__device__ __noinline__ int describe(const int *pointer) {
    return *pointer + 10 * __isShared(pointer) + 20 * __isLocal(pointer) + 30 * __isConstant(pointer) + 40 * __isGlobal(pointer);
}

KERNEL(generic_addresses) {
    __shared__ int tile[64];
    __device__ static int counter = 4;
    int own[2] = {2, 2};
    tile[threadIdx.x] = 1;
    const int *all[4] = {tile + threadIdx.x, own + T % 2, primes + 1, &counter};
    y[T] = describe(all[T % 4]);
}

KERNEL(early_exit) {
    __shared__ int tile[40];
    if (threadIdx.x >= 40) return;
    tile[threadIdx.x] = T;
    __syncthreads();
    y[T] = tile[39 - threadIdx.x] + __syncthreads_count(T % 2);
}

KERNEL(jump_table) {
    switch (T % 8) {
    case 0: y[T] = __popc(T); break;
    case 1: y[T] = __clz(T); break;
    case 2: y[T] = __brev(T) >> 24; break;
    case 3: y[T] = __byte_perm(T, 0x500, 0x2250); break;
    case 4: y[T] = __vsadu4(T * 0x01010101u, 0x00ff0a80); break;
    case 5: y[T] = __dp4a(T, -3, 7); break;
    case 6: y[T] = __funnelshift_l(0xf0000000, T, 4); break;
    default: y[T] = (unsigned long long)(((unsigned __int128)T << 100) / 12345 >> 64);
    }
}

KERNEL(maths) {
    double v = x[T];
    y[T] = sin(1e9 * v) + exp(v) + log1p(v * v) + cbrt(v) + erfc(v) + atan2(v, 2.0) + 1 / sqrt(2 + v * v) + tgamma(5 + v);
}

KERNEL(narrow_floats) {
    __half2 pair = __hfma2(__floats2half2_rn(x[T], 1), __float2half2_rn(2), __float2half2_rn(0.25f));
    y[T] = __low2float(pair) + float(__hmul(__float2bfloat16(x[T]), __float2bfloat16(3))) + float(__nv_fp8_e4m3(x[T]));
}

KERNEL(atomics) {
    __shared__ float total;
    if (threadIdx.x == 0) total = 0;
    __syncthreads();
    atomicAdd_block(&total, T);
    __syncthreads();
    atomicAdd(y + 1, total);
#ifdef __CUDACC_DEBUG__
    // Here the swap is a call, so nothing shows that a plain load would be only its first guess.
    unsigned long long *most = (unsigned long long *)y, old = 0, expected;
#else
    unsigned long long *most = (unsigned long long *)y, old = *most, expected;
#endif
    do {
        expected = old;
        old = atomicCAS(most, expected, __double_as_longlong(fmax(__longlong_as_double(expected), T)));
    } while (old != expected);
}

KERNEL(groups) {
    auto tile = cg::tiled_partition<8>(cg::this_thread_block());
    int sum = cg::reduce(tile, T, cg::plus<int>());
    y[T] = T % 3 ? sum : sum + cg::coalesced_threads().size();
#if __CUDA_ARCH__ >= 800
    sum = cg::reduce(cg::tiled_partition<64>(cg::this_thread_block()), 1, cg::plus<int>());
    y[T] += sum - 64;
#endif
}

KERNEL(grid_barrier) {
    y[T] = T;
    cg::this_grid().sync();
    double other = y[127 - T];
    cg::this_grid().sync();
    y[T] = other;
}

KERNEL(library_barrier) {
#pragma nv_diag_suppress static_var_with_dynamic_init
    __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
    __shared__ alignas(16) float tile[64];
    auto block = cg::this_thread_block();
    if (threadIdx.x == 0) init(&barrier, 64);
    block.sync();
    cuda::memcpy_async(block, tile, x + 64 * blockIdx.x, cuda::aligned_size_t<16>(256), barrier);
    barrier.arrive_and_wait();
    y[T] = tile[63 - threadIdx.x];
}

KERNEL(fragments) {
    using namespace nvcuda::wmma;
    __shared__ alignas(32) half operand[256];
    __shared__ alignas(32) float result[256];
    for (int i = threadIdx.x; i < 256; i += 64) operand[i] = i % 7;
    __syncthreads();
    if (threadIdx.x < 32) {
        fragment<matrix_a, 16, 16, 16, half, row_major> a;
        fragment<matrix_b, 16, 16, 16, half, col_major> b;
        fragment<accumulator, 16, 16, 16, float> sums;
        fill_fragment(sums, 1);
        load_matrix_sync(a, operand, 16);
        load_matrix_sync(b, operand, 16);
        mma_sync(sums, a, b, sums);
        store_matrix_sync(result, sums, 16, mem_row_major);
    }
    __syncthreads();
    y[T] = result[T];
}

KERNEL(talk) {
    if (T == 3) printf("%s %d %.2f %lld\n", words[1], T, x[0], -1ll << 40);
    assert(x[0] > 0);
}

struct Settings {
    char step;
    const float *from;
    int offsets[3];
};

extern "C" __global__ void settings(const __grid_constant__ Settings settings, double *y) {
    y[T] = settings.from[T * settings.step] + settings.offsets[T % 3];
}
