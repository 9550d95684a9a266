//! `assert!` and `println!` on tiles.

use super::*;

#[kernel(threads = 64)]
fn positive(x: &Tensor<f32, 2>, limit: f32) {
    let tile = x.load_tile([4, 32], (0, 0));
    assert!(tile > 0.0, "{tile} is not positive");
    assert!(tile < limit, "{} is {} too much", tile, tile - limit);
    assert_ne!(tile, 7.0);
}

#[test]
fn an_assertion_names_a_present_element_that_fails() {
    let (stream, kernel) = crate::dsl::load(positive);
    let outcome = |odd_one: f32| {
        let x = table([3, 21], |row, column| if (row, column) == (2, 13) { odd_one } else { 1.0 });
        let x = stream.upload(&x)?.reshape([3, 21])?;
        kernel.launch(&stream, Grid::new(1, 64), (&x, 10.0))?;
        anyhow::Ok(stream.download(&x)?)
    };
    outcome(2.0).unwrap();
    let wanted = ["-1.5 is not positive (in row 2, column 13 of the tile)", "12.5 is 2.5 too much", "tile != 7.0"];
    for (odd_one, wanted) in [-1.5, 12.5, 7.0].into_iter().zip(wanted) {
        let message = format!("{:#}", outcome(odd_one).unwrap_err());
        assert!(message.contains(wanted), "{message}");
    }
}

#[test]
fn tiles_of_any_types_are_printed_beside_scalars() {
    #[kernel(threads = 32)]
    fn show(x: &Tensor<f16>, limit: u8) {
        let tile = x.load_tile([1, 8], 0);
        println!("{tile:.1} {} {limit}", tile.is_nan());
    }
    let text = show().mlir().unwrap().to_owned();
    assert!(text.contains("mosaic.print") && text.contains(r#""%.1f %llu %llu\0A""#), "{text}");
    assert!(crate::dsl::ptx(show).contains("vprintf"));
}
