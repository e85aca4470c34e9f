//! Floats of at most eight bits, each stored in a byte of its own.

/// What a format does with the codes that IEEE 754 reserves.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Specials {
    /// The highest exponent holds the infinities and the NaNs.
    Ieee,
    /// No infinities; the highest magnitude is NaN.
    HighestIsNan,
    /// No infinities; the code of negative zero is NaN.
    NegativeZeroIsNan,
    /// Every code is a number.
    None,
}

/// A format. One without a mantissa holds only powers of two: it has no sign and no zero.
#[derive(Clone, Copy)]
pub(crate) struct Minifloat {
    pub exponent_bits: u32,
    pub mantissa_bits: u32,
    pub bias: i32,
    pub specials: Specials,
}

impl Minifloat {
    /// The sign bit, which is also the number of magnitudes.
    fn sign(self) -> u32 {
        1 << (self.exponent_bits + self.mantissa_bits)
    }

    fn highest_finite(self) -> u32 {
        let reserved = match self.specials {
            Specials::Ieee => 1 << self.mantissa_bits,
            Specials::HighestIsNan => 1,
            Specials::NegativeZeroIsNan | Specials::None => 0,
        };
        self.sign() - 1 - reserved
    }

    /// The value of a magnitude, as if no code were reserved.
    fn magnitude(self, code: u32) -> f64 {
        let exponent = (code >> self.mantissa_bits) as i32;
        let mantissas = f64::from(1 << self.mantissa_bits);
        let fraction = f64::from(code % (1 << self.mantissa_bits)) / mantissas;
        let is_subnormal = exponent == 0 && self.mantissa_bits > 0;
        2_f64.powi(exponent - self.bias)
            * if is_subnormal {
                2.0 * fraction
            } else {
                1.0 + fraction
            }
    }

    pub fn highest(self) -> f64 {
        self.magnitude(self.highest_finite())
    }

    pub fn decode(self, byte: u8) -> f64 {
        let code = u32::from(byte) % self.sign();
        let is_negative = u32::from(byte) & self.sign() != 0;
        let magnitude = match self.specials {
            Specials::NegativeZeroIsNan if is_negative && code == 0 => f64::NAN,
            _ if code <= self.highest_finite() => self.magnitude(code),
            Specials::Ieee if code == self.highest_finite() + 1 => f64::INFINITY,
            _ => f64::NAN,
        };
        if is_negative { -magnitude } else { magnitude }
    }

    /// Rounds to the nearest value; ties go to the even code, or upwards where there is no
    /// mantissa. What is too large becomes infinity if there is one, else NaN if there is one, else
    /// the highest value.
    pub fn encode(self, value: f64) -> u8 {
        let sign = if value.is_sign_negative() {
            self.sign()
        } else {
            0
        };
        let is_nearer_to_next = |code: u32| {
            let midpoint = (self.magnitude(code) + self.magnitude(code + 1)) / 2.0;
            value.abs() > midpoint
                || value.abs() == midpoint && (code % 2 == 1 || self.mantissa_bits == 0)
        };
        let code = (0..=self.highest_finite()).find(|&code| !is_nearer_to_next(code));
        let byte = match (self.specials, code.filter(|_| !value.is_nan())) {
            (Specials::NegativeZeroIsNan, Some(0)) => 0,
            (_, Some(code)) => sign | code,
            (Specials::Ieee, None) if !value.is_nan() => sign | (self.highest_finite() + 1),
            (Specials::Ieee | Specials::HighestIsNan, None) => sign | (self.sign() - 1),
            (Specials::NegativeZeroIsNan, None) => self.sign(),
            (Specials::None, None) if value.is_nan() => self.sign(),
            (Specials::None, None) => sign | self.highest_finite(),
        };
        byte as u8
    }
}

#[cfg(test)]
mod tests {
    use crate::DType;

    #[test]
    fn every_number_encodes_to_its_own_code() {
        let formats = DType::ALL.iter().filter_map(|dtype| dtype.minifloat());
        let highest: Vec<f64> = formats.clone().map(|format| format.highest()).collect();
        assert_eq!(
            highest,
            [448.0, 240.0, 57344.0, 57344.0, 2_f64.powi(127), 6.0]
        );
        for format in formats {
            for byte in (0..=255)
                .take(2 * format.sign() as usize)
                .filter(|&byte| !format.decode(byte).is_nan())
            {
                assert_eq!(format.encode(format.decode(byte)), byte);
            }
        }
    }
}
