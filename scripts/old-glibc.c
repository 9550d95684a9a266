/* What the static libraries of LLVM and libstdc++ take from a glibc after 2.28. See link-portable.sh. */

#include <malloc.h>
#include <stdint.h>
#include <sys/random.h>

#pragma GCC visibility push(hidden)

/* Zero is always right: it only makes reference counts atomic. */
char __libc_single_threaded = 0;

/* It seeds hashes and names temporary files. */
uint32_t old_arc4random(void) __asm__("arc4random");
uint32_t old_arc4random(void) {
    uint32_t bits = (uint32_t)(uintptr_t)&bits;
    return getrandom(&bits, sizeof bits, 0) < 0 ? ~bits : bits;
}

/* Only LLVM's timers read it, for a column that Mosaic does not show. */
struct mallinfo2 old_mallinfo2(void) __asm__("mallinfo2");
struct mallinfo2 old_mallinfo2(void) { return (struct mallinfo2){0}; }
