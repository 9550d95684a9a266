//! The three transforms of a Winograd convolution, each as one `linalg.generic` over constant matrices.
//!
//! A transform multiplies a tile by a matrix on the left, and by its transpose on the right. Upstream's decomposition is a
//! loop of small products, which would be as many launches.

use crate::Result;
use crate::ir::{Attr, Builder, Op, Type};

/// A matrix as whole numbers, and their common divisor.
type Matrix = (&'static [&'static [i32]], f64);

/// G, Bᵀ and Aᵀ for F(2, 3), F(4, 3) and F(2, 5), scaled as MLIR defines the ops.
#[rustfmt::skip]
const MATRICES: [[Matrix; 3]; 3] = [
    [
        (&[&[-2, 0, 0], &[1, -1, 1], &[1, 1, 1], &[0, 0, 2]], 2.0),
        (&[&[-1, 0, 1, 0], &[0, -1, 1, 0], &[0, 1, 1, 0], &[0, -1, 0, 1]], 1.0),
        (&[&[1, 1, 1, 0], &[0, -1, 1, 1]], 1.0),
    ],
    [
        (&[&[12, 0, 0], &[-4, 4, -4], &[-4, -4, -4], &[1, -2, 4], &[1, 2, 4], &[0, 0, 12]], 12.0),
        (&[&[4, 0, -5, 0, 1, 0], &[0, 4, -4, -1, 1, 0], &[0, -4, -4, 1, 1, 0],
           &[0, 4, -2, -4, 2, 0], &[0, -4, -2, 4, 2, 0], &[0, 4, 0, -5, 0, 1]], 16.0),
        (&[&[1, 2, 2, 1, 1, 0], &[0, -2, 2, -2, 2, 0], &[0, 2, 2, 4, 4, 0], &[0, -2, 2, -8, 8, 4]], 0.25),
    ],
    [
        (&[&[60, 0, 0, 0, 0], &[10, -10, 10, -10, 10], &[-10, -10, -10, -10, -10],
           &[-16, 8, -4, 2, -1], &[1, 2, 4, 8, 16], &[0, 0, 0, 0, 60]], 60.0),
        (&[&[2, 3, -4, -3, 2, 0], &[0, 2, 1, -5, 2, 0], &[0, -2, -5, -1, 2, 0],
           &[0, 4, -2, -4, 2, 0], &[0, -2, -4, 2, 4, 0], &[0, 2, 3, -4, -3, 2]], 16.0),
        (&[&[1, 2, 2, 4, 2, 0], &[0, -2, 2, -2, 4, 1]], 0.125),
    ],
];

/// For an axis that is not transformed.
const ONE: Matrix = (&[&[1]], 1.0);

fn tensor(sizes: &[i64], element: Type) -> String {
    format!("tensor<{}{element}>", sizes.iter().map(|size| format!("{size}x")).collect::<String>())
}

/// The ops that define `%name` as the matrix, and its type.
fn constant(name: &str, (rows, divisor): Matrix, element: Type) -> (String, String) {
    let numbers: Vec<Vec<f64>> =
        rows.iter().map(|row| row.iter().map(|&it| f64::from(it) / divisor).collect()).collect();
    let ty = tensor(&[rows.len() as i64, rows[0].len() as i64], element);
    (format!("%{name} = arith.constant dense<{numbers:?}> : {ty}"), ty)
}

pub(super) fn expand(b: Builder<'_>, op: Op) -> Result<()> {
    let (input, output) = (op.operand(0), op.operand(1));
    let sizes = |ty: Type| ty.shape().into_iter().collect::<Option<Vec<i64>>>();
    let (element, to) = (output.ty().element(), output.ty());
    let matrices = op.attr("fmr").and_then(Attr::int).and_then(|case| MATRICES.get(case as usize));
    let is_float = element.float_width().is_some() && input.ty().element() == element;
    let (Some(old), Some(new), Some(matrices), true) = (sizes(input.ty()), sizes(to), matrices, is_float) else {
        let error = op.unsupported(format!("`{}` needs static shapes, and floats of one type", op.name()));
        return Err(error.with_help("use the convolution itself, such as `linalg.conv_2d_nhwc_fhwc`"));
    };
    let which = ["filter", "input", "output"].iter().position(|name| op.name().contains(name)).unwrap_or(0);
    let transformed = if which == 2 { &old } else { &new };
    let [left, right] = [0, 1].map(|axis| if transformed[axis] == 1 { ONE } else { matrices[which] });
    let [height, width] = [0, 1].map(|axis| if transformed[axis] == 1 { 1 } else { matrices[2].0.len() as i64 });
    // Row `a` of the left matrix meets row `i` of the tile, and row `b` of the right one its column `j`.
    let (loops, from, into, sums) = match which {
        0 => ("a, b, c, f", "f, i, j, c".to_owned(), "a, b, c, f", new),
        1 => ("a, b, h, w, n, c", format!("n, h * {height} + i, w * {width} + j, c"), "a, b, h, w, n, c", new),
        _ => {
            let tiles = vec![old[4], old[2], height, old[3], width, old[5]];
            ("n, h, a, w, b, f", "i, j, h, w, n, f".to_owned(), "n, h, a, w, b, f", tiles)
        }
    };
    let ((define_left, left), (define_right, right)) =
        (constant("left", left, element), constant("right", right, element));
    let maps = [&from, "a, i", "b, j", into].map(|indices| format!("affine_map<({loops}, i, j) -> ({indices})>"));
    let kinds = format!(r#"{}"reduction", "reduction""#, r#""parallel", "#.repeat(sums.len()));
    let (from, sums) = (input.ty(), tensor(&sums, element));
    let end = match which {
        2 => format!(
            "%joined = tensor.collapse_shape %sums [[0], [1, 2], [3, 4], [5]] : {sums} into {to}
             %total = arith.addf %joined, %output : {to}
             return %total : {to}"
        ),
        _ => format!("return %sums : {to}"),
    };
    let body = format!(
        "{define_left}
         {define_right}
         %zeros = arith.constant dense<0.0> : {sums}
         %sums = linalg.generic {{indexing_maps = [{}], iterator_types = [{kinds}]}}
             ins(%input, %left, %right : {from}, {left}, {right}) outs(%zeros : {sums}) {{
           ^bb0(%x: {element}, %l: {element}, %r: {element}, %sum: {element}):
             %weight = arith.mulf %l, %r : {element}
             %term = arith.mulf %weight, %x : {element}
             %next = arith.addf %sum, %term : {element}
             linalg.yield %next : {element}
         }} -> {sums}
         {end}",
        maps.join(", ")
    );
    let results = b.splice(&[("input", input), ("output", output)], &[to], &body).map_err(|_| {
        let error = op.invalid(format!("the tiles of this `{}` do not cover its image exactly", op.name()));
        error.with_help("pad the image to a whole number of tiles")
    })?;
    op.replace_with(&results);
    Ok(())
}
