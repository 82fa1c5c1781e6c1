#include "tests/testing.h"

#include "kernels/formats.h"

TEST(bf16_rounds_to_nearest_with_ties_to_even) {
    for (uint32_t code = 0; code <= 0xFFFF; code++) {
        if (!isfinite(lks_from_bf16(code))) {
            continue;
        }
        uint32_t bits = code << 16;
        assert_int_equal(lks_to_bf16(lks_from_bf16(code)), code);
        assert_int_equal(lks_to_bf16(lks_float_from_bits(bits + 0x7FFF)), code);
        assert_int_equal(lks_to_bf16(lks_float_from_bits(bits + 0x8000)), code + code % 2);
        assert_int_equal(lks_to_bf16(lks_float_from_bits(bits + 0x8001)), code + 1);
    }
}

TEST(bf16_keeps_infinities_and_nan_apart) {
    assert_true(lks_from_bf16(0xC049) == -3.140625f);
    assert_int_equal(lks_to_bf16(INFINITY), 0x7F80);
    assert_int_equal(lks_to_bf16(-INFINITY), 0xFF80);
    assert_int_equal(lks_to_bf16(lks_float_from_bits(0x7F800001)), 0x7FFF);
    assert_int_equal(lks_to_bf16(lks_float_from_bits(0xFFFFFFFF)), 0x7FFF);
}

TEST(fp8_has_the_values_of_e4m3) {
    assert_true(lks_from_fp8(0x01) == 0x1p-9f);
    assert_true(lks_from_fp8(0x08) == 0x1p-6f);
    assert_true(lks_from_fp8(0x38) == 1);
    assert_true(lks_from_fp8(0xC5) == -3.25f);
    assert_true(lks_from_fp8(0x7E) == LKS_FP8_MAX);
    assert_true(isnan(lks_from_fp8(0x7F)) && isnan(lks_from_fp8(0xFF)));
}

TEST(fp8_rounds_to_nearest_with_ties_to_even) {
    for (int code = 0; code < 0xFE; code++) {
        if ((code & 0x7F) >= 0x7E) {
            continue;
        }
        float near = lks_from_fp8(code);
        float far = lks_from_fp8(code + 1);
        float middle = (near + far) / 2;
        assert_int_equal(lks_to_fp8(near), code);
        assert_int_equal(lks_to_fp8(nextafterf(middle, near)), code);
        assert_int_equal(lks_to_fp8(middle), code + code % 2);
        assert_int_equal(lks_to_fp8(nextafterf(middle, far)), code + 1);
    }
}

TEST(fp8_saturates) {
    assert_int_equal(lks_to_fp8(448), 0x7E);
    assert_int_equal(lks_to_fp8(480), 0x7E);
    assert_int_equal(lks_to_fp8(INFINITY), 0x7E);
    assert_int_equal(lks_to_fp8(-1e30f), 0xFE);
    assert_int_equal(lks_to_fp8(NAN), 0x7F);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bf16_rounds_to_nearest_with_ties_to_even),
        cmocka_unit_test(bf16_keeps_infinities_and_nan_apart),
        cmocka_unit_test(fp8_has_the_values_of_e4m3),
        cmocka_unit_test(fp8_rounds_to_nearest_with_ties_to_even),
        cmocka_unit_test(fp8_saturates),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
