/* Index arithmetic. A divisor is zero only where the result goes unused, so that must merely not trap. */
INLINE idx index_min(idx a, idx b) { return a < b ? a : b; }
INLINE idx index_max(idx a, idx b) { return a > b ? a : b; }
INLINE idx index_div(idx a, idx b) { return (uidx)a / (uidx)index_max(b, 1); }
INLINE idx index_mod(idx a, idx b) { return (uidx)a % (uidx)index_max(b, 1); }
INLINE idx index_floor_div(idx a, idx b) { return a < 0 ? ~index_div(~a, b) : index_div(a, b); }
INLINE idx index_floor_mod(idx a, idx b) { return a - index_floor_div(a, b) * b; }

/* Arithmetic on integer data. Dividing by zero gives 0, as in NumPy, and nothing traps. */
INLINE i64 index_signed_div(i64 a, i64 b) { return b == 0 ? 0 : b == -1 ? (i64)-(u64)a : a / b; }
INLINE i64 index_signed_rem(i64 a, i64 b) { return b == 0 || b == -1 ? 0 : a % b; }
INLINE u64 index_unsigned_div(u64 a, u64 b) { return b == 0 ? 0 : a / b; }
INLINE u64 index_unsigned_rem(u64 a, u64 b) { return b == 0 ? 0 : a % b; }
INLINE u64 index_unsigned_pow(u64 base, u64 exponent) {
    u64 result = 1;
    for (; exponent; exponent >>= 1, base *= base)
        if (exponent & 1) result *= base;
    return result;
}
INLINE i64 index_signed_pow(i64 base, i64 exponent) {
    return exponent < 0 && base != 1 && base != -1 ? 0 : index_unsigned_pow(base, exponent);
}
