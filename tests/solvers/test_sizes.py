from random import Random

from finfarm.solvers.sizes import magic_number


def test_a_magic_number_divides_every_31_bit_number():
    random = Random(0)
    near_powers = [2**bits + step for bits in range(1, 31) for step in (-1, 0, 1)]
    for divisor in (*near_powers, 2**31 - 1, *(random.randrange(1, 2**bits) for bits in range(1, 32))):
        multiplier, shift = magic_number(divisor)
        last = (2**31 - 1) // divisor * divisor
        assert 2**31 <= multiplier < 2**32
        for number in (0, divisor - 1, divisor, last - 1, last, 2**31 - 1, random.randrange(2**31)):
            assert number * multiplier >> shift == number // divisor
