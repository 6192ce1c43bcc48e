use serde_json::Value;

use super::metric::MetricFlag;
use super::statistics::{FALSE_PASS_RATE, judge};
use super::*;
use crate::util::Usd;

pub(super) const LIMITS: Limits = Limits { quality_pct: 5.0, speed_pct: 5.0, min_saving_pct: None };

pub(super) fn metric(typed: &str) -> Metric {
    let MetricFlag(name, rule) = typed.parse().unwrap();
    Metric::new(&name, &rule).unwrap()
}

pub(super) fn read(log: &str, metric: &Metric) -> Result<Readings, String> {
    let mut reader = Reader::new([metric]).unwrap();
    log.as_bytes().chunks(7).for_each(|part| reader.feed(part));
    reader.finish()
}

/// `nan`, `absent`, `unclear` or the number.
pub(super) fn value(log: &str, name: &str) -> String {
    let metric = metric(&format!("{name}:lower"));
    let readings = read(log, &metric).unwrap();
    let metric = readings.bind(&metric).remove(0);
    match readings.find(&metric).map(|series| series.value(&metric)) {
        None => "absent".into(),
        Some(_) if readings.is_broken(&metric) => "nan".into(),
        Some(None) => "unclear".into(),
        Some(Some(value)) => value.to_string(),
    }
}

#[test]
fn every_style_of_log_gives_its_last_value() {
    let two_losses = "step 250: train loss 2.1040, val loss 2.2315";
    let bars =
        " iteration   90/ 8000 | learning rate: 1.5E-04 | lm loss: 6.25E+00 | loss scale: 1.0 |";
    let cases = [
        (
            "Epoch 2: 40%|██| 79/200 [01:02<01:33, 1.29it/s, loss=0.5]\rEpoch 2: 40%|██| 80/200 [01:02<01:33, 1.29it/s, loss=0.412, lr=3e-5]",
            "loss",
            "0.412",
        ),
        ("80/200 [01:02<01:33, 1.29it/s]\r81/200 [01:02<01:33,  4.00s/it]", "it/s", "0.25"),
        ("loss=1.9, v_num=7k2a, global_step=1.5e+4]Traceback", "global_step", "15000"),
        ("step:120/5000 train_loss:4.1021 step_avg:151.20ms", "train_loss", "4.1021"),
        ("step:120/5000 train_loss:4.1021 step_avg:151.20ms", "step_avg", "151.2"),
        ("step:120/5000 train_loss:4.1021", "loss", "4.1021"),
        ("iter 40: loss 3.2210, time 88.10ms, mfu 31.02%", "mfu", "31.02"),
        (&format!("iter 40: loss 3.2210, time 88.10ms\n{two_losses}"), "loss", "3.221"),
        (two_losses, "val loss", "2.2315"),
        (two_losses, "val_loss", "2.2315"),
        (two_losses, "loss", "absent"),
        (
            "{'loss': 1.208, 'grad_norm': nan, 'learning_rate': 2e-05, 'epoch': 0.4}",
            "loss",
            "1.208",
        ),
        ("{'loss': 1.208, 'grad_norm': nan}\n{'loss': 1.1, 'grad_norm': 0.3}", "grad_norm", "nan"),
        (
            "{'loss': '0.7312', 'num_tokens': '2.1e+05'}\n{'eval_loss': 0.91}\n{'train_loss': 1.5}",
            "loss",
            "0.7312",
        ),
        ("{'eval_loss': 0.91, 'eval/rewards/mean': -2}", "eval/rewards/mean", "-2"),
        ("{'eval_loss': 0.91, 'box/loss': 3}", "loss", "absent"),
        ("{\"train_loss\": 2.31, \"test_acc1\": 61.2}\n{\"train_loss\": NaN}", "train_loss", "nan"),
        ("{\n  \"loss\": -Infinity\n}", "loss", "nan"),
        (
            "30/250 [==>...] - ETA: 0:41 - loss: 4.1e-03 - accuracy: 0.712024-05-01 10:00:00.1: W tensorflow",
            "accuracy",
            "0.71",
        ),
        ("30/250 - loss: 0.9\x08\x08\x08 - loss: 4.1e-03 - val_loss: 7", "loss", "0.0041"),
        (bars, "lm loss", "6.25"),
        (bars, "loss", "6.25"),
        (bars, "learning rate", "0.00015"),
        ("loss scale: 1.0\nloss information follows", "loss", "absent"),
        (
            "\x1b[32m(Worker pid=88)\x1b[0m [rank0]: trainer-1  | \x1b[1mLoss\x1b[0m=\x1b[36m0.25\x1b[0m",
            "loss",
            "0.25",
        ),
        ("a=1,loss=2,b=3", "loss", "2"),
        ("loss: tensor(0.5, device='cuda:0')", "loss", "0.5"),
        ("Verlust loss=0,412", "loss", "0.412"),
        ("tokens: 12,345", "tokens", "12345"),
    ];
    for (log, name, expected) in cases {
        assert_eq!(value(log, name), expected, "{name} in {log:?}");
    }
}

#[test]
fn a_table_reads_alike_however_it_was_saved() {
    let cases = [
        "epoch,loss\n1,2.5\n2,1.204\n",
        "  epoch,   loss,  metrics/mAP50(B)\n  1,   2.5, 0.1\n  2, 1.204, 0.2",
        "\u{feff}Training results, March\r\n\r\nEpoch;Loss\r\n1;2,5\r\n;\r\n2;1,204\r\n;\r\n",
        "sep=;\nepoch;loss\n2;1,204\nAverage;7\n",
        "\"epoch\",\"loss\"\n\"2\",\"1,204\"\n",
        "epoch\tloss\n2\t1.204\n",
        "loss\n2,5\n1,204\n",
        "epoch,step,loss,val_loss\n0,49,1.204,\n0,49,,0.91\n",
        "epoch,loss,lr\n1,1.204,0.1\n2,1.1",
        "epoch,loss\n1,9\nepoch,loss\n2,1.204\nsaving model, please wait\n",
        "metric,value\nloss,1.204\naccuracy,0.9\n",
        "split,loss\ntrain,1.204\n",
    ];
    for table in cases {
        assert_eq!(value(table, "loss"), "1.204", "{table:?}");
    }
    assert_eq!(value("epoch,metrics/mAP50(B)\n3,0.388\n", "metrics/mAP50(B)"), "0.388");
    assert_eq!(value("epoch,loss\n1,nan\n2,1\n", "loss"), "nan");
    assert!(read("epoch,loss\n1,0,5\n", &metric("loss")).unwrap_err().contains("decimal commas"));
}

#[test]
fn a_long_series_keeps_its_ends_and_a_bounded_curve() {
    let metric = metric("loss");
    let log = (1..=5001).map(|step| format!("loss={step}\n")).collect::<String>();
    let curve = read(&log, &metric).unwrap().find(&metric).unwrap().curve(series::Axis::Count);
    assert_eq!((curve[0], curve[curve.len() - 1]), ((1.0, 1.0), (5001.0, 5001.0)));
    assert!((200..=401).contains(&curve.len()));
}

fn sample(log: &str, price: f64) -> Sample {
    Sample {
        readings: read(log, &metric("loss")).unwrap(),
        usd_per_hour: Some(Usd::from_dollars(price)),
        ..Sample::default()
    }
}

fn compared(baseline: &str, candidate: &str) -> Comparison {
    let side =
        |logs: &str, price| logs.split('|').map(|log| sample(log, price)).collect::<Vec<_>>();
    compare(&side(baseline, 1.20), &side(candidate, 0.89), &[metric("loss:lower")], LIMITS)
}

#[test]
fn the_verdict_on_each_side_of_each_limit() {
    let cases = [
        ("loss=1", "loss=1.05", "pass"),
        ("loss=1", "loss=1.0501", "fail"),
        ("loss=1", "loss=0.1", "pass"),
        ("loss=-1", "loss=-0.96", "pass"),
        ("loss=-1", "loss=-0.94", "fail"),
        ("loss=0", "loss=0", "pass"),
        ("loss=0", "loss=0.001", "fail"),
        ("loss=1", "loss=nan\nloss=1", "fail"),
        ("loss=nan", "loss=1", "fail"),
        ("loss=1", "val loss=1", "fail"),
        ("nothing", "nothing", "inconclusive"),
        ("loss=1 seconds=100", "loss=1 seconds=105", "pass"),
        ("loss=1 seconds=100", "loss=1 seconds=106", "fail"),
        ("loss=1 seconds=1", "loss=1 seconds=2.9", "pass"),
        ("loss=1 seconds=1", "loss=1 seconds=3", "fail"),
        ("loss=1 runtime 12.4", "loss=1 runtime 30", "fail"),
        ("loss=1 seconds=9 CUDA Runtime 12.4", "loss=1 seconds=30 CUDA runtime: 12.4", "fail"),
        ("loss=1 elapsed 2min", "loss=1 elapsed 100", "pass"),
        ("loss=1 elapsed 1:59:00", "loss=1 elapsed 9:00", "pass"),
        ("loss=1|loss=1.01|loss=0.99", "loss=1|loss=1.02|loss=1.01", "pass"),
        ("loss=1|loss=1.3|loss=0.7", "loss=1|loss=1.3|loss=0.7", "inconclusive"),
        ("loss=1|loss=1.01|loss=0.99", "loss=1.2|loss=1.22|loss=1.21", "fail"),
        ("loss=1|loss=1|loss=1", "loss=1|loss=1|loss=nan", "fail"),
    ];
    for (baseline, candidate, expected) in cases {
        let found = compared(baseline, candidate);
        assert_eq!(
            found.verdict.word(),
            expected,
            "{baseline} against {candidate}: {}",
            found.reason
        );
    }
}

#[test]
fn a_metric_that_should_stay_the_same_fails_on_either_side() {
    let cases = [
        ("1", "1.05", "pass"),
        ("1", "0.95", "pass"),
        ("1", "1.051", "fail"),
        ("1", "0.949", "fail"),
        ("1", "0", "fail"),
        ("-1", "-1.04", "pass"),
        ("-1", "-1.06", "fail"),
        ("0", "0", "pass"),
        ("1 1.01 0.99", "1 1.01 0.99", "pass"),
        ("1 1.01 0.99", "0.8 0.81 0.79", "fail"),
        ("1 1.01 0.99", "0.94 0.96 0.95", "inconclusive"),
    ];
    for (old, new, expected) in cases {
        let side = |values: &str| {
            values.split(' ').map(|value| sample(&format!("loss={value}"), 1.0)).collect::<Vec<_>>()
        };
        let found = compare(&side(old), &side(new), &[metric("loss:same:5%")], LIMITS);
        assert_eq!(
            (found.verdict.word(), found.warnings.len()),
            (expected, 0),
            "{old} against {new}"
        );
    }
}

#[test]
fn an_improvement_too_large_to_believe_and_a_shorter_run_get_warnings() {
    let warnings = |old, new| compared(old, new).warnings.join("; ");
    assert!(warnings("loss=1.0", "loss=0.0").contains("loss is 100% better, which is too large"));
    assert_eq!(warnings("loss=1.0", "loss=0.8"), "");
    assert!(warnings("step 900 loss=1", "step 90 loss=1").contains("at step 90 in the candidate"));
}

#[test]
fn a_lower_hourly_price_can_cost_more_per_run() {
    let found = compared("loss=1 seconds=100", "loss=1 seconds=150");
    assert_eq!(
        (found.hourly_saving_pct.map(f64::round), found.run_saving_pct.map(f64::round)),
        (Some(26.0), Some(-11.0))
    );
    assert!(
        found.notes[0].contains("11% more expensive per run: the cheaper GPU costs more"),
        "{:?}",
        found.notes
    );
    let with = |least| {
        compare(
            &[sample("loss=1 seconds=99", 1.6)],
            &[sample("loss=1 seconds=99", 0.89)],
            &[metric("loss")],
            Limits { min_saving_pct: Some(least), ..LIMITS },
        )
    };
    assert_eq!((with(44.0).verdict, with(45.0).verdict), (Verdict::Pass, Verdict::Fail));
}

#[test]
fn a_simulated_run_is_never_compared_with_a_real_one() {
    let found = compare(
        &[Sample { simulated: true, ..sample("loss=1", 1.0) }],
        &[sample("loss=1", 1.0)],
        &[metric("loss")],
        LIMITS,
    );
    assert_eq!((found.verdict, found.simulated), (Verdict::Inconclusive, true));
}

#[test]
fn the_statistics_agree_with_scipy() {
    let stored: Value =
        serde_json::from_str(include_str!("../../tests/fixtures/scipy-t-tests.json")).unwrap();
    let mut verdicts = std::collections::BTreeSet::new();
    for case in stored["cases"].as_array().unwrap() {
        let values = |side: &str| serde_json::from_value::<Vec<f64>>(case[side].clone()).unwrap();
        let better = serde_json::from_value(case["better"].clone()).unwrap();
        let (verdict, p) = judge(
            &values("baseline"),
            &values("candidate"),
            better,
            case["within_pct"].as_f64().unwrap(),
        );
        assert!((p.unwrap() - case["p"].as_f64().unwrap()).abs() < 1e-9, "{p:?} for {case}");
        verdicts.insert(verdict);
    }
    assert_eq!(verdicts.len(), 3);
}

#[test]
fn a_candidate_at_its_limit_passes_no_more_often_than_stated() {
    const TRIES: usize = 10_000;
    let mut random = fastrand::Rng::with_seed(7);
    let mut normal = |count: usize, mean: f64, spread: f64| -> Vec<f64> {
        (0..count)
            .map(|_| {
                mean + spread
                    * (-2.0 * (1.0 - random.f64()).ln()).sqrt()
                    * (std::f64::consts::TAU * random.f64()).cos()
            })
            .collect()
    };
    for (old, new, old_spread, new_spread) in [
        (2, 2, 0.02, 0.02),
        (3, 3, 0.01, 0.01),
        (5, 5, 0.05, 0.05),
        (10, 2, 0.02, 0.02),
        (3, 10, 0.03, 0.03),
        (4, 4, 0.01, 0.03),
    ] {
        let mut rate = |shift: f64| {
            let passes = (0..TRIES).filter(|_| {
                judge(
                    &normal(old, 1.0, old_spread),
                    &normal(new, 1.0 + shift, new_spread),
                    Better::Lower,
                    5.0,
                )
                .0 == Verdict::Pass
            });
            passes.count() as f64 / TRIES as f64
        };
        let at_limit = rate(0.05);
        let much_better = rate(-0.3);
        println!("{old} against {new} runs: {:.1}% false passes", at_limit * 100.0);
        assert!(
            at_limit <= FALSE_PASS_RATE && much_better > 0.95,
            "{old} against {new}: {at_limit}, {much_better}"
        );
    }
}

#[test]
fn a_name_implies_a_direction_only_by_whole_words() {
    let cases = [
        ("valLoss val/squared_error mape val/smape reward_loss", "lower"),
        (
            "sentiment_accuracy mAP50-95 top1_acc f1 rewards/mean val/ssim ms_ssim eval/success_rate eval_top1",
            "higher",
        ),
        ("ms/step step_ms sec/step_time train_runtime latency_p50 seconds", "lower speed"),
        (
            "it/s tokens/sec tokens/second/gpu tokens/sec/gpu samples_per_second throughput",
            "higher speed",
        ),
        ("val/score top_k heatmap_size time_to_accuracy", "unclear"),
    ];
    for (names, expected) in cases {
        for name in names.split(' ') {
            let found = Metric::new(name, &Default::default()).map_or("unclear".into(), |metric| {
                format!("{:?}{}", metric.better, if metric.is_speed { " speed" } else { "" })
                    .to_lowercase()
            });
            assert_eq!(found, expected, "{name}");
        }
    }
    assert!(!metric("val/ssim:higher").is_speed);
}

#[test]
fn a_time_that_was_asked_for_must_be_found_and_may_have_a_pattern() {
    let timed = [sample("loss=1 seconds=9", 1.0)];
    let untimed = [sample("loss=1", 1.0)];
    assert_eq!(
        compare(&timed, &untimed, &[metric("loss"), metric("seconds")], LIMITS).verdict,
        Verdict::Inconclusive
    );
    let own = Metric { pattern: Some(r"took (\d+)".into()), ..metric("seconds") };
    assert_eq!(read("took 70\nelapsed 3\n", &own).unwrap().seconds, Some(70.0));
}
