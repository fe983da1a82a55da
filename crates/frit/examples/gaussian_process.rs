//! Trains a Gaussian process whose kernel compares data with the third derivative of a small network. The gradient goes
//! through that derivative and through a Cholesky factor, in `f64`.
//!
//! An argument gives another number of training steps.

use std::error::Error;
use std::time::Instant;

use frit::{Array, Key, Tree, jacfwd, jacrev, jit, value_and_grad, vmap, zip_with};

const WIDTH: usize = 8;
const FEATURES: usize = 3;
const SITES: usize = 48;
const TIMES: usize = 32;

/// `A` is an array on the device, or its elements on the host.
#[derive(Clone, Tree)]
struct Model<A = Array<f64>> {
    w1: A,
    b1: A,
    w2: A,
    b2: A,
    w3: A,
    log_scale: A,
    log_gain: A,
    log_noise: A,
}

struct Data<A = Array<f64>> {
    sites: A,
    heights: A,
    times: A,
    targets: A,
}

impl Model {
    fn network(&self, t: Array<f64>) -> Array<f64> {
        let hidden = (&self.w1 * t + &self.b1).tanh();
        (hidden.matmul(&self.w2) + &self.b2).tanh().matmul(&self.w3)
    }

    fn kernel(&self, a: &Array<f64>, b: &Array<f64>) -> Array<f64> {
        let [a, b] = [a, b].map(|points| points / self.log_scale.exp());
        let distance = a.powi(2).sum_axis(1).insert_axis(1) + b.powi(2).sum_axis(1) - 2.0 * a.matmul(b.t());
        (&self.log_gain - distance / 2.0).exp()
    }

    /// The negative log marginal likelihood, plus the squared error of the posterior mean.
    fn loss(&self, Data { sites, heights, times, targets }: &Data) -> Array<f64> {
        let lower = (self.kernel(sites, sites) + self.log_noise.exp() * Array::eye(SITES)).cholesky();
        let weights = lower.t().solve_upper(lower.solve_lower(heights));
        let jerks = vmap(jacfwd(jacrev(jacfwd(|t| self.network(t)))))(times.clone());
        let mean = weights.matmul(self.kernel(sites, &jerks));
        heights.matmul(weights) / 2.0 + lower.diagonal().ln().sum() + (mean - targets).powi(2).sum()
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let steps: u32 = std::env::args().nth(1).map_or(Ok(200), |count| count.parse())?;
    let keys: [Key; 10] = Key::new(0).split();
    let normal = |key: usize, spread: f64, shape: &[usize]| keys[key].normal::<f64>(shape) * spread;
    let mut model = Model {
        w1: normal(0, 0.8, &[WIDTH]),
        b1: normal(1, 0.5, &[WIDTH]),
        w2: normal(2, 0.4, &[WIDTH, WIDTH]),
        b2: normal(3, 0.3, &[WIDTH]),
        w3: normal(4, 0.4, &[WIDTH, FEATURES]),
        log_scale: normal(5, 0.2, &[FEATURES]) + 0.2,
        log_gain: Array::from(0.1),
        log_noise: Array::from(-1.5),
    };
    let data = Data {
        sites: normal(6, 1.0, &[SITES, FEATURES]),
        heights: normal(7, 1.0, &[SITES]),
        times: keys[8].uniform::<f64>(&[TIMES]) * 2.0 - 1.0,
        targets: normal(9, 1.0, &[TIMES]),
    };

    // Gradient descent, with each element's move limited.
    let step = jit(|model: Model| {
        let (loss, gradient) = value_and_grad(|model: Model| model.loss(&data))(model.clone());
        let next = zip_with(&model, &gradient, |p: Array<f64>, slope| p - 0.002 * slope.tanh());
        (loss, gradient, next)
    });
    let start = Instant::now();
    let (first, gradient, _) = step.call(model.clone())?;
    let (first, compile) = (first.to_scalar()?, start.elapsed());
    host::check(&model, &data, first, &gradient)?;

    let start = Instant::now();
    for _ in 0..steps {
        model = step.call(model)?.2;
    }
    let (last, gradient, _) = step.call(model.clone())?;
    let (last, run) = (last.to_scalar()?, start.elapsed() / (steps + 1));
    println!("{steps} steps on {}: first call {compile:.1?}, each later one {run:.3?}", frit::device()?);
    println!("the loss went from {first:.6} to {last:.6}");
    host::check(&model, &data, last, &gradient)?;
    if steps > 0 && last >= first {
        return Err("training did not lower the loss".into());
    }
    println!("before and after, the loss and its gradient agree with plain Rust and finite differences");
    Ok(())
}

/// The same loss in plain Rust: the network's derivatives by the chain rule, and elimination in place of a factor.
mod host {
    use super::*;

    type Elements = Vec<f64>;

    impl<A> Model<A> {
        fn fields(&mut self) -> [&mut A; 8] {
            let Self { w1, b1, w2, b2, w3, log_scale, log_gain, log_noise } = self;
            [w1, b1, w2, b2, w3, log_scale, log_gain, log_noise]
        }
    }

    fn download(model: &Model) -> frit::Result<Model<Elements>> {
        let [w1, b1, w2, b2, w3, log_scale, log_gain, log_noise] = model.clone().fields().map(|field| field.to_vec());
        let (log_scale, log_gain, log_noise) = (log_scale?, log_gain?, log_noise?);
        Ok(Model { w1: w1?, b1: b1?, w2: w2?, b2: b2?, w3: w3?, log_scale, log_gain, log_noise })
    }

    /// `tanh(u)` and its first three derivatives, from those of `u`.
    fn tanh([u, u1, u2, u3]: [f64; 4]) -> [f64; 4] {
        let y = u.tanh();
        let d1 = 1.0 - y * y;
        let (d2, d3) = (-2.0 * y * d1, d1 * (6.0 * y * y - 2.0));
        [y, d1 * u1, d2 * u1 * u1 + d1 * u2, d3 * u1.powi(3) + 3.0 * d2 * u1 * u2 + d1 * u3]
    }

    fn jerk(p: &Model<Elements>, t: f64) -> [f64; FEATURES] {
        let hidden: [_; WIDTH] = std::array::from_fn(|i| tanh([p.w1[i] * t + p.b1[i], p.w1[i], 0.0, 0.0]));
        let outer: [_; WIDTH] = std::array::from_fn(|j| {
            let mut u = std::array::from_fn(|order| (0..WIDTH).map(|i| hidden[i][order] * p.w2[i * WIDTH + j]).sum());
            u[0] += p.b2[j];
            tanh(u)[3]
        });
        std::array::from_fn(|k| (0..WIDTH).map(|j| outer[j] * p.w3[j * FEATURES + k]).sum())
    }

    fn loss(p: &Model<Elements>, data: &Data<Elements>) -> f64 {
        let covariances = |to: &[f64]| -> Elements {
            let distance =
                |site: &[f64]| (0..FEATURES).map(|k| ((site[k] - to[k]) / p.log_scale[k].exp()).powi(2)).sum::<f64>();
            data.sites.chunks(FEATURES).map(|site| (p.log_gain[0] - distance(site) / 2.0).exp()).collect()
        };
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        let mut rows: Vec<Elements> = data.sites.chunks(FEATURES).map(covariances).collect();
        for (i, row) in rows.iter_mut().enumerate() {
            row[i] += p.log_noise[0].exp();
            row.push(data.heights[i]);
        }
        for i in 0..SITES {
            let pivot = rows[i].clone();
            for (_, row) in rows.iter_mut().enumerate().filter(|&(j, _)| j != i) {
                let factor = row[i] / pivot[i];
                row.iter_mut().zip(&pivot).for_each(|(element, above)| *element -= factor * above);
            }
        }
        let weights: Elements = (0..SITES).map(|i| rows[i][SITES] / rows[i][i]).collect();
        let log_determinant: f64 = (0..SITES).map(|i| rows[i][i].ln()).sum();
        let error = |(&t, target): (&f64, &f64)| (dot(&weights, &covariances(&jerk(p, t))) - target).powi(2);
        (dot(&data.heights, &weights) + log_determinant) / 2.0
            + data.times.iter().zip(&data.targets).map(error).sum::<f64>()
    }

    pub fn check(model: &Model, data: &Data, value: f64, gradient: &Model) -> Result<(), Box<dyn Error>> {
        let [sites, heights, times, targets] =
            [&data.sites, &data.heights, &data.times, &data.targets].map(Array::to_vec);
        let (p, data) = (download(model)?, Data { sites: sites?, heights: heights?, times: times?, targets: targets? });
        let agree = |what: String, got: f64, wanted: f64, tolerance: f64| {
            let is_close = (got - wanted).abs() <= tolerance * (1.0 + wanted.abs());
            is_close.then_some(()).ok_or_else(|| format!("{what} is {got}, not {wanted}"))
        };
        agree("the loss".into(), value, loss(&p, &data), 1e-10)?;
        for (field, slopes) in download(gradient)?.fields().into_iter().enumerate() {
            for (k, &slope) in slopes.iter().enumerate() {
                let nudged = |by: f64| {
                    let mut p = p.clone();
                    p.fields()[field][k] += by;
                    loss(&p, &data)
                };
                agree(format!("slope {k} of field {field}"), slope, (nudged(1e-5) - nudged(-1e-5)) / 2e-5, 1e-6)?;
            }
        }
        Ok(())
    }
}
