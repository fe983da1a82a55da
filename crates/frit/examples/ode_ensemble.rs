//! Integrates the Lorenz system for a sweep of one parameter: `vmap` of an RK4 loop, which becomes one kernel.
//!
//! It is the program of `examples/lorenz.py`. An argument gives another number of systems.

use std::error::Error;
use std::time::{Duration, Instant};

use frit::{Array, fori_loop, jit, stack, vmap};

const STEPS: usize = 1000;
const DT: f32 = 0.001;

fn solve(rho: Array<f32>) -> Array<f32> {
    let field = |u: &Array<f32>| {
        let [x, y, z] = [0, 1, 2].map(|k| u.at(k));
        stack(&[10.0 * (&y - &x), &x * (&rho - &z) - &y, x * y - 8.0 / 3.0 * z])
    };
    fori_loop(0..STEPS, Array::from([1.0, 0.0, 0.0]), |_, u| {
        let k1 = field(&u);
        let k2 = field(&(&u + DT / 2.0 * &k1));
        let k3 = field(&(&u + DT / 2.0 * &k2));
        let k4 = field(&(&u + DT * &k3));
        u + DT / 6.0 * (k1 + 2.0 * k2 + 2.0 * k3 + k4)
    })
}

/// The same in plain Rust, in double precision.
fn solve_on_host(rho: f64) -> [f64; 3] {
    let dt = f64::from(DT);
    let field = |[x, y, z]: [f64; 3]| [10.0 * (y - x), x * (rho - z) - y, x * y - 8.0 / 3.0 * z];
    (0..STEPS).fold([1.0, 0.0, 0.0], |u, _| {
        let ahead = |time: f64, slope: [f64; 3]| field([0, 1, 2].map(|k| u[k] + time * slope[k]));
        let k1 = field(u);
        let k2 = ahead(dt / 2.0, k1);
        let k3 = ahead(dt / 2.0, k2);
        let k4 = ahead(dt, k3);
        [0, 1, 2].map(|k| u[k] + dt / 6.0 * (k1[k] + 2.0 * k2[k] + 2.0 * k3[k] + k4[k]))
    })
}

fn main() -> Result<(), Box<dyn Error>> {
    let systems: usize = std::env::args().nth(1).map_or(Ok(16384), |count| count.parse())?;
    let rhos: Vec<f32> = (0..systems).map(|k| 28.0 * k as f32 / (systems.max(2) - 1) as f32).collect();
    let (sweep, argument) = (jit(vmap(solve)), Array::from(&rhos[..]));

    let start = Instant::now();
    let explanation = sweep.explain(&argument)?;
    let (compile, mut run) = (start.elapsed(), Duration::MAX);
    for _ in 0..3 {
        let start = Instant::now();
        sweep.call(argument.clone())?.wait()?;
        run = run.min(start.elapsed());
    }
    println!("{explanation}");
    println!("{systems} systems on {}: compile {compile:.1?}, run {run:.3?}", frit::device()?);

    let ends = sweep.call(argument)?.to_vec()?;
    for (&rho, end) in rhos.iter().zip(ends.chunks(3)) {
        let wanted = solve_on_host(rho.into());
        if !end.iter().zip(wanted).all(|(&got, want)| (f64::from(got) - want).abs() < 1e-3) {
            return Err(format!("for rho = {rho} the end point is {end:?}, not {wanted:?}").into());
        }
    }
    if explanation.launches() != Some(1) {
        return Err("the sweep is not one kernel".into());
    }
    println!("every end point agrees with plain Rust");
    Ok(())
}
