// Sound kernels, from which one barrier, fence, wait or bound at a time is taken out.
//
// KERNEL gives a kernel's name, its blocks, their threads, and the blocks of a cluster. Each gets COUNT floats to read, as
// many to write, and zeroed flags. It leaves out the marked piece whose line is `without`.

#define COUNT 1000
#define KERNEL(name, blocks, threads, cluster) \
    extern "C" __global__ void name(int without, const float *x, float *y, unsigned *flags)
#define BARRIER(...) if (without != __LINE__) { __VA_ARGS__; }
#define FENCE BARRIER
#define WAIT BARRIER
#define BOUND(...) (without == __LINE__ || (__VA_ARGS__))
#define T threadIdx.x
#define B blockIdx.x

__device__ unsigned shared(const void *pointer) { return __cvta_generic_to_shared(pointer); }

__device__ void wait_for(unsigned long long *barrier, unsigned parity) {
    asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again; }"
                 :: "r"(shared(barrier)), "r"(parity) : "memory");
}

__device__ void initialise(unsigned long long *barrier, unsigned count) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1; fence.mbarrier_init.release.cluster;" :: "r"(shared(barrier)), "r"(count) : "memory");
}

__device__ void arrive(unsigned long long *barrier) {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" :: "r"(shared(barrier)) : "memory");
}

__device__ void fetch(float *to, const float *from, unsigned bytes, unsigned long long *barrier) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%3], %2;"
                 "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 :: "r"(shared(to)), "l"(from), "r"(bytes), "r"(shared(barrier)) : "memory");
}

__device__ void cluster_barrier() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }
__device__ void proxy_fence() { asm volatile("fence.proxy.async;" ::: "memory"); }

KERNEL(scale, 4, 256, 1) {
    int i = B * 256 + T;
    float value = BOUND(i < COUNT) ? x[i] : 0;
    if (BOUND(i < COUNT)) y[i] = 2 * value;
}

KERNEL(stencil, 5, 200, 1) {
    __shared__ float tile[202];
    int i = B * 200 + T;
    tile[T + 1] = x[i] + i;
    if (T == 0) tile[0] = BOUND(i > 0) ? x[i - 1] : 0;
    if (T == 199) tile[201] = BOUND(i + 1 < COUNT) ? x[i + 1] : 0;
    BARRIER(__syncthreads());
    y[i] = tile[T] + tile[T + 1] + tile[T + 2];
}

KERNEL(transpose, 1, 256, 1) {
    __shared__ float tile[16][17];
    for (int base = 0; base < 768; base += 256) {
        tile[T / 16][T % 16] = x[base + T] + base;
        BARRIER(__syncthreads());
        y[base + T] = tile[T % 16][T / 16];
        BARRIER(__syncthreads());
    }
}

KERNEL(tree_sum, 2, 256, 1) {
    __shared__ float sums[256];
    sums[T] = x[B * 256 + T] + 1;
    BARRIER(__syncthreads());
    for (int half = 128; half >= 32; half /= 2) {
        if (T < half) sums[T] += sums[T + half];
        BARRIER(__syncthreads());
    }
    for (int half = 16; half > 0 && T < 32; half /= 2) {
        if (T < half) sums[T] += sums[T + half];
        BARRIER(__syncwarp());
    }
    if (T == 0) y[B] = sums[0];
}

KERNEL(scan, 1, 128, 1) {
    __shared__ float sums[128];
    sums[T] = x[T] + 1;
    for (int step = 1; step < 128; step *= 2) {
        BARRIER(__syncthreads());
        float before = BOUND(T >= step) ? sums[T - step] : 0;
        BARRIER(__syncthreads());
        sums[T] += before;
    }
    y[T] = sums[T];
}

KERNEL(histogram, 2, 128, 1) {
    __shared__ unsigned bins[64];
    if (BOUND(T < 64)) bins[T] = 0;
    BARRIER(__syncthreads());
    atomicAdd(&bins[(int(x[B * 128 + T]) + 7 * T) % 64], 1);
    BARRIER(__syncthreads());
    if (T < 64) atomicAdd(&flags[T], bins[T]);
}

KERNEL(window, 1, 32, 1) {
    float last[8];
    for (int i = 0; i < 8; i++) last[i] = x[T + i];
    int pick = int(x[T]) + T % 9;
    y[T] = BOUND(pick < 8) ? last[pick] : 0;
}

KERNEL(last_block_sums, 4, 32, 1) {
    if (T != 0) return;
    y[B] = x[B] + B;
    FENCE(__threadfence());
    if (atomicAdd(flags, 1) != 3) return;
    FENCE(__threadfence());
    y[4] = y[0] + y[1] + y[2] + y[3];
}

KERNEL(under_lock, 4, 64, 1) {
    if (T == 0) {
        WAIT(while (atomicCAS(flags, 0, 1) != 0));
        FENCE(__threadfence());
    }
    BARRIER(__syncthreads());
    y[T] += x[T] + 1;
    BARRIER(__syncthreads());
    if (T == 0) {
        FENCE(__threadfence());
        atomicExch(flags, 0);
    }
}

KERNEL(chain, 4, 32, 1) {
    if (T != 0) return;
    volatile unsigned *ready = flags;
    if (B > 0) WAIT(while (ready[B - 1] == 0));
    __threadfence();
    y[B] = x[B] + (B > 0 ? y[B - 1] : 1);
    __threadfence_block();
    FENCE(__threadfence());
    ready[B] = 1;
}

KERNEL(named_barriers, 1, 64, 1) {
    __shared__ float slot[32];
    for (int round = 0; round < 2; round++) {
        if (T < 32) slot[T] = x[T] + round;
        BARRIER(asm volatile("bar.sync 1, 64;" ::: "memory"));
        if (T >= 32) y[32 * round + T] = slot[T - 32];
        BARRIER(asm volatile("bar.sync 2, 64;" ::: "memory"));
    }
}

KERNEL(small_copies, 1, 64, 1) {
    __shared__ __align__(16) float tile[256];
    for (int base = 0; base < 512; base += 256) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(shared(tile + 4 * T)), "l"(x + base + 4 * T) : "memory");
        WAIT(asm volatile("cp.async.commit_group;" ::: "memory"));
        WAIT(asm volatile("cp.async.wait_group 0;" ::: "memory"));
        BARRIER(__syncthreads());
        y[base + T] = tile[255 - T];
        BARRIER(__syncthreads());
    }
}

KERNEL(ring, 1, 96, 1) {
    __shared__ __align__(16) float tile[64];
    __shared__ unsigned long long full, empty;
    if (T == 0) initialise(&full, 1), initialise(&empty, 64);
    __syncthreads();
    if (T == 64) fetch(tile, x, 256, &full);
    if (T < 64) {
        WAIT(wait_for(&full, 0));
        y[T] = tile[T];
        FENCE(proxy_fence());
        arrive(&empty);
    } else if (T == 64) {
        wait_for(&full, 0);
        WAIT(wait_for(&empty, 0));
        fetch(tile, x + 64, 256, &full);
    }
    __syncthreads();
    if (T == 64) wait_for(&full, 1);
}

KERNEL(bulk_store, 1, 64, 1) {
    __shared__ __align__(16) float tile[64];
    for (int base = 0; base < 128; base += 64) {
        tile[T] = x[base + T] + base;
        FENCE(proxy_fence());
        BARRIER(__syncthreads());
        if (T == 0) {
            asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 256; cp.async.bulk.commit_group;"
                         :: "l"(y + base), "r"(shared(tile)) : "memory");
            WAIT(asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"));
        }
        __syncthreads();
    }
}

KERNEL(exchange, 2, 32, 2) {
    __shared__ float tile[32];
    tile[T] = x[B * 32 + T] + B;
    BARRIER(cluster_barrier());
    y[B * 32 + T] = ((float *)__cluster_map_shared_rank(tile, B ^ 1))[T];
    BARRIER(cluster_barrier());
}

KERNEL(product, 1, 128, 1) {
    __shared__ __align__(128) unsigned operand[512];
    for (int i = T; i < 512; i += 128) operand[i] = 0x3c003c00;
    FENCE(proxy_fence());
    BARRIER(__syncthreads());
    unsigned long long descriptor = (shared(operand) & 0x3ffff) >> 4 | 8ull << 16 | 16ull << 32;
    float a = x[T], b = 0, c = 0, d = 0;
    FENCE(asm volatile("wgmma.fence.sync.aligned;" : "+f"(a), "+f"(b), "+f"(c), "+f"(d) :: "memory"));
    asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %4, 1, 1, 1, 0, 0;"
                 "wgmma.commit_group.sync.aligned;" : "+f"(a), "+f"(b), "+f"(c), "+f"(d) : "l"(descriptor) : "memory");
    WAIT(asm volatile("wgmma.wait_group.sync.aligned 0;" : "+f"(a), "+f"(b), "+f"(c), "+f"(d) :: "memory"));
    y[T] = a + b + c + d;
}
