//! Parses and prints Kubernetes quantities.

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

pub fn bytes(quantity: &Quantity) -> Option<u64> {
    number(quantity).map(|size| size.ceil() as u64)
}

pub fn thousandths(quantity: &Quantity) -> Option<u128> {
    number(quantity).map(|amount| (amount * 1000.0).round() as u128)
}

fn number(quantity: &Quantity) -> Option<f64> {
    let text = quantity.0.as_str();
    let binary = ["Ki", "Mi", "Gi", "Ti", "Pi"].into_iter().zip(1..).map(|(unit, power)| (unit, 1024f64.powi(power)));
    let decimal = ["k", "M", "G", "T", "P"].into_iter().zip(1..).map(|(unit, power)| (unit, 1000f64.powi(power)));
    let mut units = binary.chain(decimal).chain([("m", 0.001), ("", 1.0)]);
    let size = units.find_map(|(unit, factor)| Some(text.strip_suffix(unit)?.parse::<f64>().ok()? * factor))?;
    (0.0..1e18).contains(&size).then_some(size)
}

/// Prints a size, rounded up to whole mebibytes.
pub fn text(bytes: u64) -> String {
    match bytes % GIB {
        0 => format!("{}Gi", bytes / GIB),
        _ => format!("{}Mi", bytes.div_ceil(MIB)),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    #[test]
    fn every_notation_is_read() {
        for (text, expected) in [
            ("8Gi", Some(8 * GIB)),
            ("1.5Gi", Some(1536 * MIB)),
            ("2G", Some(2_000_000_000)),
            ("2e9", Some(2_000_000_000)),
            ("1181116006400m", Some(1_181_116_007)),
            ("8GB", None),
            ("-1Gi", None),
            ("inf", None),
            ("", None),
        ] {
            assert_eq!(bytes(&Quantity(text.into())), expected, "{text}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_printed_size_reads_back(mebibytes in 0..1u64 << 24) {
            prop_assert_eq!(bytes(&Quantity(text(mebibytes * MIB))), Some(mebibytes * MIB));
        }
    }
}
