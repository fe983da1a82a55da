//! Looks up the pixels under points of an image, with one hand-written kernel for `f32` and `f64`.
//!
//! An argument gives another number of points.

use std::error::Error;
use std::time::{Duration, Instant};

use frit::{Array, Float, Kernel, Key, Ref};

const EXTENT: [u32; 2] = [1080, 37];

fn sample<T: Float>(i: Array<i64>, (image, points, pixels, shades): (Ref<T>, Ref<T>, Ref<u32>, Ref<T>)) {
    let extent = Array::from(EXTENT);
    let scaled = points.at(&i).load().maximum(T::from_f64(0.0)) * extent.cast::<T>();
    let pixel = scaled.floor().cast::<u32>().minimum(extent - 1);
    shades.at(&i).store(image.at((pixel.at(0), pixel.at(1))).load());
    pixels.at(&i).store(pixel);
}

fn check<T: Float + Into<f64>>(count: usize) -> Result<(), Box<dyn Error>> {
    let ([image_key, point_key], [rows, columns]) = (Key::new(0).split(), EXTENT.map(|size| size as usize));
    let image = image_key.uniform::<T>(&[rows, columns]);
    let mut points = (point_key.uniform::<T>(&[count, 2]) * T::from_f64(1.5) - T::from_f64(0.25)).to_vec()?;
    // On and beyond each border. 3e6 * 1080 fits u32, but not i32.
    let borders = [0.5, 0.5, 0.0, 1.0, -0.0, 1.0 - 2f64.powi(-24), -3.0, 7.0, 0.25, f64::NEG_INFINITY, 3e6, 0.75];
    points.iter_mut().zip(borders).for_each(|(point, border)| *point = T::from_f64(border));
    let mut arrays =
        (image, Array::from_slice(&points, &[count, 2]), Array::zeros(&[count, 2]), Array::zeros(&[count]));

    let (kernel, start) = (Kernel::new(sample::<T>), Instant::now());
    let compiled = kernel.compile(count, &arrays)?;
    let (compile, mut run) = (start.elapsed(), Duration::MAX);
    for _ in 0..3 {
        let start = Instant::now();
        arrays = kernel.launch(count, arrays)?;
        run = run.min(start.elapsed());
    }
    println!(
        "{}: compile {compile:.1?}, run {run:.3?}, {} lines of code",
        std::any::type_name::<T>(),
        compiled.code().lines().count()
    );
    println!("  {compiled}");

    let (image, pixels, shades) = (arrays.0.to_vec()?, arrays.2.to_vec()?, arrays.3.to_vec()?);
    for ((point, pixel), &shade) in points.chunks(2).zip(pixels.chunks(2)).zip(&shades) {
        let wanted = [0, 1].map(|k| {
            let scaled: f64 = T::from_f64(point[k].into() * f64::from(EXTENT[k])).into();
            scaled.floor().clamp(0.0, f64::from(EXTENT[k] - 1)) as u32
        });
        if pixel != wanted || shade != image[wanted[0] as usize * columns + wanted[1] as usize] {
            return Err(format!("{point:?} gave pixel {pixel:?} and shade {shade:?}, but lies in {wanted:?}").into());
        }
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let count = std::env::args().nth(1).map_or(Ok(100_003), |count| count.parse())?;
    println!("{count} points on {}", frit::device()?);
    check::<f32>(count)?;
    check::<f64>(count)?;
    println!("every pixel and shade agrees with plain Rust");
    Ok(())
}
