/* CRC-32C using the CPU's instruction if available, and otherwise lookup tables. */

#include "core.h"

#if defined(__GNUC__) && defined(__x86_64__)
#include <nmmintrin.h>
#define HARDWARE "sse4.2"
#define WITH_CRC __attribute__((target("sse4.2")))
#define CRC_WORD(crc, word) _mm_crc32_u64(crc, word)
#define CRC_BYTE(crc, byte) _mm_crc32_u8((uint32_t)(crc), byte)
#define HAS_CRC() __builtin_cpu_supports("sse4.2")

#elif defined(__GNUC__) && defined(__aarch64__) && (defined(__linux__) || defined(__ARM_FEATURE_CRC32))
#define HARDWARE "armv8"
#if defined(__ARM_FEATURE_CRC32)
#define WITH_CRC
#define HAS_CRC() true
#else
#include <sys/auxv.h>
#define HAS_CRC() (getauxval(AT_HWCAP) & 1 << 7) /* HWCAP_CRC32 */
#if defined(__clang__)
#define WITH_CRC __attribute__((target("crc")))
#else
#define WITH_CRC __attribute__((target("+crc")))
#endif
#endif
/* Older releases of arm_acle.h hide these unless the whole file is built for CRC. */
#if defined(__clang__)
#define CRC_WORD(crc, word) __builtin_arm_crc32cd((uint32_t)(crc), word)
#define CRC_BYTE(crc, byte) __builtin_arm_crc32cb((uint32_t)(crc), byte)
#else
#define CRC_WORD(crc, word) __builtin_aarch64_crc32cx((uint32_t)(crc), word)
#define CRC_BYTE(crc, byte) __builtin_aarch64_crc32cb((uint32_t)(crc), byte)
#endif
#endif

#define POLYNOMIAL 0x82F63B78u

/* tables[n][b] is the remainder of byte b followed by n zero bytes. */
static uint32_t tables[8][256];

uint32_t crc32c_by_table(uint32_t previous, const uint8_t *data, size_t size) {
    uint32_t crc = ~previous;
    for (; size >= 8; data += 8, size -= 8) {
        uint64_t word = load64(data) ^ crc;
        crc = 0;
        for (int n = 0; n < 8; n++) crc ^= tables[7 - n][word >> 8 * n & 0xFF];
    }
    for (; size; data++, size--) crc = tables[0][(crc ^ *data) & 0xFF] ^ crc >> 8;
    return ~crc;
}

static void build_tables(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? POLYNOMIAL : 0);
        tables[0][byte] = crc;
    }
    for (int n = 1; n < 8; n++)
        for (int byte = 0; byte < 256; byte++)
            tables[n][byte] = tables[0][tables[n - 1][byte] & 0xFF] ^ tables[n - 1][byte] >> 8;
}

#ifdef HARDWARE

/* The instruction takes three cycles but can start every cycle, so three lanes of the data run at once.
 * A lane's remainder is then shifted by the next lane's length, a linear operation done by table lookup. */
enum { LONG_LANE = 1024, MIDDLE_LANE = 256, SHORT_LANE = 64 };
typedef uint32_t Shift[4][256];

static Shift long_shift, middle_shift, short_shift;
static bool in_hardware;

static WITH_CRC void build_shift(Shift shift, size_t lane) {
    for (int bit = 0; bit < 32; bit++) {
        uint64_t crc = 1u << bit;
        for (size_t done = 0; done < lane; done += 8) crc = CRC_WORD(crc, 0);
        uint32_t *table = shift[bit / 8], top = 1u << bit % 8;
        for (uint32_t below = 0; below < top; below++) table[top | below] = table[below] ^ (uint32_t)crc;
    }
}

static inline uint32_t shifted(Shift shift, uint64_t crc) {
    return shift[0][crc & 0xFF] ^ shift[1][crc >> 8 & 0xFF] ^ shift[2][crc >> 16 & 0xFF] ^
           shift[3][crc >> 24 & 0xFF];
}

static inline WITH_CRC uint64_t three_lanes(uint64_t first, const uint8_t *data, size_t lane, Shift shift) {
    uint64_t second = 0, third = 0;
#pragma GCC unroll 8
    for (size_t at = 0; at < lane; at += 8) {
        first = CRC_WORD(first, load64(data + at));
        second = CRC_WORD(second, load64(data + lane + at));
        third = CRC_WORD(third, load64(data + 2 * lane + at));
    }
    return shifted(shift, shifted(shift, first) ^ second) ^ third;
}

static WITH_CRC uint32_t crc32c_in_hardware(uint32_t previous, const uint8_t *data, size_t size) {
    uint64_t crc = (uint32_t)~previous;
    for (; size >= 3 * LONG_LANE; data += 3 * LONG_LANE, size -= 3 * LONG_LANE)
        crc = three_lanes(crc, data, LONG_LANE, long_shift);
    for (; size >= 3 * MIDDLE_LANE; data += 3 * MIDDLE_LANE, size -= 3 * MIDDLE_LANE)
        crc = three_lanes(crc, data, MIDDLE_LANE, middle_shift);
    for (; size >= 3 * SHORT_LANE; data += 3 * SHORT_LANE, size -= 3 * SHORT_LANE)
        crc = three_lanes(crc, data, SHORT_LANE, short_shift);
    for (; size >= 8; data += 8, size -= 8) crc = CRC_WORD(crc, load64(data));
    for (; size; data++, size--) crc = CRC_BYTE(crc, *data);
    return ~(uint32_t)crc;
}

#endif

const char *crc32c_start(void) {
    build_tables();
#ifdef HARDWARE
    if (HAS_CRC()) {
        build_shift(long_shift, LONG_LANE);
        build_shift(middle_shift, MIDDLE_LANE);
        build_shift(short_shift, SHORT_LANE);
        in_hardware = true;
        return HARDWARE;
    }
#endif
    return "table";
}

uint32_t crc32c(uint32_t previous, const uint8_t *data, size_t size) {
#ifdef HARDWARE
    if (in_hardware) return crc32c_in_hardware(previous, data, size);
#endif
    return crc32c_by_table(previous, data, size);
}
