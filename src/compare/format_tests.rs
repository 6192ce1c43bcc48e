//! The formats of common trainers, and text that must not be guessed at.

use proptest::prelude::*;

use super::metric::Take;
use super::series::Axis;
use super::tests::{LIMITS, metric, read, value};
use super::*;
use crate::util::{property_config, text};

/// Compares two logs on the named metrics, or on the usual ones.
fn judged(baseline: &str, candidate: &str, named: &[&str]) -> Comparison {
    let mut metrics: Vec<Metric> = named.iter().map(|name| metric(name)).collect();
    if metrics.is_empty() {
        metrics = choose_metrics(&MetricArgs::default(), &Default::default()).unwrap();
    }
    let side = |log: &str| {
        let mut reader = Reader::new(&metrics).unwrap();
        reader.feed(log.as_bytes());
        [Sample { source: "log".into(), readings: reader.finish().unwrap(), ..Sample::default() }]
    };
    compare(&side(baseline), &side(candidate), &metrics, LIMITS)
}

/// The usual metrics of a log, as `name=value`.
fn usual(log: &str) -> String {
    let shown = |row: &Row| format!("{}={}", row.name, text::or_dash(row.baseline));
    text::join(judged(log, log, &[]).metrics.iter().map(shown), ", ")
}

#[test]
fn a_duration_is_read_in_any_unit_and_in_several_parts() {
    let cases = [
        ("elapsed: 55 seconds", 55.0),
        ("elapsed: 12 minutes", 720.0),
        ("elapsed: 2 hrs", 7200.0),
        ("elapsed: 1m 58s", 118.0),
        ("elapsed: 1h 55m", 6900.0),
        ("elapsed=1h2m3.5s loss=1", 3723.5),
        ("Elapsed time: 1 Hour, 5 minutes and 3 seconds.", 3903.0),
        ("elapsed: 1,5 h", 5400.0),
        ("elapsed 1:02:03", 3723.0),
        ("elapsed 02:03.5", 123.5),
        ("elapsed 1:30 h", 5400.0),
        ("elapsed: 01h:02m:03s", 3723.0),
        ("Elapsed: 2-01:00:00", 176_400.0),
        ("Training time 1 day, 2:00:00", 93_600.0),
        ("duration: PT1H2M", 3720.0),
        ("duration_ms=1500", 1.5),
        ("elapsed (min): 3", 180.0),
        ("Total training time: 3 min", 180.0),
        ("{\"elapsed_hours\": 0.5}", 1800.0),
        ("epoch,loss,duration\n1,2,1h 5m\n", 3900.0),
        ("  train_runtime            = 0:01:02.50", 62.5),
        ("{'train_runtime': 9.5}\n{'eval_runtime': 2.0}", 9.5),
        ("Training time 0:10:03\nTest: Total time: 0:00:05", 603.0),
        ("Training complete in 3m 5s", 185.0),
        ("2 epochs completed in 0.5 hours.", 1800.0),
        ("real\t1m5.000s", 65.0),
        ("\tElapsed (wall clock) time (h:mm:ss or m:ss): 1:02.50", 62.5),
        ("time: 50 minutes", 3000.0),
        ("elapsed 55 val loss 0.3", 55.0),
        ("elapsed: 55 learning rate: 0.1", 55.0),
        ("elapsed: 5 min, 100 steps", 300.0),
        ("elapsed: 5 min 100 steps", 300.0),
        ("elapsed=55 h=3", 55.0),
        ("elapsed=55   h=3", 55.0),
        ("elapsed: 2   hours", 7200.0),
        ("elapsed:\t2\thours", 7200.0),
        ("elapsed: 2 (hours)", 7200.0),
        ("elapsed: 2 [h]", 7200.0),
        ("elapsed: ~2 hours", 7200.0),
        ("Total time was about 2 hours", 7200.0),
        (r#"{"elapsed": 2, "unit": "h"}"#, 7200.0),
    ];
    let wrong =
        cases.map(|(log, seconds)| (log, read(log, &metric("loss")).unwrap().seconds, seconds));
    let wrong: Vec<_> =
        wrong.iter().filter(|(_, found, seconds)| *found != Some(*seconds)).collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
    for log in ["time 88ms\ntime 90ms", "elapsed: 5 ms/step", "Wall time,Value\n1.7e9,1\n"] {
        assert_eq!(read(log, &metric("loss")).unwrap().seconds, None, "{log}");
    }
}

#[test]
fn what_cannot_be_interpreted_is_inconclusive_and_is_quoted() {
    let cases = [
        ("elapsed: 5 fortnights", "loss"),
        ("elapsed: 5x", "loss"),
        ("elapsed: two hours", "loss"),
        ("elapsed: over 2 hours", "loss"),
        ("elapsed: 1'58", "loss"),
        ("elapsed: 1 900 s", "loss"),
        (r#"{"elapsed": 2, "unit": "ticks"}"#, "loss"),
        ("elapsed: 1m30", "loss"),
        ("elapsed: 1h 30", "loss"),
        ("elapsed: 1h 30 ticks", "loss"),
        ("elapsed (ticks): 30", "loss"),
        ("acc: 0.5x", "acc"),
        ("acc: 60.0 (76.0)", "acc"),
        ("Epoch [3/10] acc: 60.0 [76.0]", "acc"),
        ("acc: 0.5/0.6", "acc"),
        ("acc: [0.5, 0.6]", "acc"),
        ("acc: 0.5 -> 0.6", "acc"),
        ("acc 0.5 0.6", "acc"),
        ("| acc | 0.5 | 0.6 |", "acc"),
        ("epoch,acc\n1,0.5\n2,about half\n", "acc"),
        ("epoch,acc,acc\n1,0.5,0.6\n", "acc"),
        ("epoch  lr  norm  acc\n1  0.1  0.5", "acc"),
        ("latency 5 ms\nlatency 5 MB", "latency"),
    ];
    for (text, name) in cases {
        let log = format!("loss=1\n{text}\n");
        for named in [&[name][..], &[]].into_iter().take(if name == "latency" { 1 } else { 2 }) {
            let found = judged(&log, &log, named);
            let line = text::excerpt(text.lines().last().unwrap());
            assert_eq!(found.verdict, Verdict::Inconclusive, "{text}: {:?}", found.metrics);
            assert!(found.reason.contains(&line), "{text}: {}", found.reason);
        }
    }
}

#[test]
fn units_are_converted_between_the_sides() {
    let cases = [
        ("latency 900ms", "latency 1.2 s", "latency", "fail"),
        ("latency 1.2s", "latency 900 ms", "latency", "pass"),
        ("latency 900ms", "latency 1.2", "latency", "inconclusive"),
        ("throughput: 950", "throughput: 1.2k", "throughput", "pass"),
        ("throughput: 50 img/s", "throughput: 60 img/min", "throughput", "fail"),
        ("throughput: 2 it/s", "throughput: 3 s/it", "throughput", "inconclusive"),
        ("memory: 900 MiB", "memory: 2 GiB", "memory:lower", "fail"),
        ("error: 0.25", "error: 25%", "error", "pass"),
        ("acc: 0.76", "acc: 58%", "acc", "fail"),
    ];
    for (old, new, name, expected) in cases {
        assert_eq!(judged(old, new, &[name]).verdict.word(), expected, "{old} against {new}");
    }
}

#[test]
fn a_bracket_counts_only_where_it_holds_the_mean_so_far() {
    let cases = [
        ("Test: [  48/48]  Time: 0.4 (0.6)  Acc@1:  60.000 ( 76.019)", "76.019"),
        ("Epoch: [3][10/500]\tLoss 6.9e+00 (7.0e+00)\tAcc@1  60.00 ( 76.00)", "76"),
        ("Test: [48/48] Acc@1 40.0 (60.0)", "60"),
        ("Test:  [100/196]  eta: 0:00:09  acc1: 60.0000 (76.5000)  time: 0.1", "76.5"),
        ("Averaged stats: lr: 0.1  acc1: 60.0 (76.5)", "76.5"),
        ("step 5 acc1=60.0 (avg: 76.5)", "76.5"),
        ("Test: [1/2] Acc@1 nan (76.0)", "nan"),
        ("Test: [48/48] Acc@1 1.0 (75.0)\n * Acc@1 75.400 (24.600) Acc@5 92.8 (7.2)", "75.4"),
        ("2026/01/02 10:00 INFO * Acc@1 75.400 (24.600)", "75.4"),
        ("acc1: 76.5 (best 80.1)", "76.5"),
        ("acc1: 76.5 (+0.3)", "76.5"),
        ("acc1: 76.5 ± 0.3", "76.5"),
        ("acc1: 76.5 (75.0, 78.0)", "76.5"),
        ("acc1: 0.765 (76.5%)", "0.765"),
        ("acc1: 76.5  [   64/60000]", "76.5"),
        ("acc1: 765/1000 (76%)", "76.5"),
    ];
    for (log, expected) in cases {
        assert_eq!(value(log, "Acc@1"), expected, "{log}");
    }
    let passes = "Test: [0/9] acc 99.0 (99.0)\nTest: [9/9] acc 1.0 (70.0)\nTest: [0/9] acc 98.0 (98.0)\nTest: [9/9] acc 1.0 (60.0)";
    let best = Metric { take: Take::Best, ..metric("acc") };
    assert_eq!(read(passes, &best).unwrap().find(&best).unwrap().value(&best), Some(70.0));
}

const DETECTION: &str = "      Epoch    GPU_mem   box_loss   cls_loss  Instances       Size
        2/2      6.73G      1.168     0.5757          6        640: 100%|██| 16/16 [00:05<00:00,  2.95it/s]
                 Class     Images  Instances      Box(P          R      mAP50  mAP50-95): 100% ━━━ 8/8 2.1it/s 3.0s
                   all        500       1200      0.911      0.905      0.962      0.657
         traffic light        500        600        0.9       0.88       0.87      0.702
                     7        500        600        0.9       0.88       0.87      0.612
Speed: 0.1ms preprocess, 2.0ms inference, 0.0ms loss, 1.1ms postprocess per image
";
const BOX: &str = "-----------------------------
| eval/              |      |
|    mean_reward     | 180  |
| rollout/           |      |
|    ep_rew_mean     | 212  |
| time/              |      |
|    total_timesteps | 8192 |
| train/             |      |
|    loss            | 7.5  |
|    value_loss      | 0.77 |
-----------------------------
";

#[test]
fn tables_drawn_for_a_terminal_are_read() {
    let prefixed = |log: &str, prefix: &str| {
        text::join(log.lines().map(|line| format!("{prefix}{line}")), "\n")
    };
    for prefix in
        ["", "[rank0]: ", "trainer-1  | ", "2026-01-02T03:04:05.678Z ", "(Worker pid=88) "]
    {
        let detection = prefixed(DETECTION, prefix);
        assert_eq!(
            usual(&detection),
            "mAP50=0.962, mAP50-95=0.657, precision=0.911, recall=0.905",
            "{prefix}"
        );
        assert_eq!(value(&detection, "box_loss"), "1.168");
        assert_eq!(
            usual(&prefixed(BOX, prefix)),
            "eval/mean_reward=180, rollout/ep_rew_mean=212",
            "{prefix}"
        );
    }
    let cases = [
        (DETECTION, "R", "0.905"),
        (DETECTION, "Box(P", "0.911"),
        (DETECTION, "metrics/mAP50-95(B)", "0.657"),
        (BOX, "ep_rew_mean", "212"),
        (BOX, "train/value_loss", "0.77"),
        (BOX, "loss", "7.5"),
        ("| eprewmean | 21.5 |\n| fps | 900 |", "eprewmean", "21.5"),
        (
            "┃ Test metric ┃ DataLoader 0 ┃\n┡━━━╇━━━┩\n│  test_acc  │  0.91  │\n└───┴───┘",
            "test_acc",
            "0.91",
        ),
        (
            "+---+---+\n| Metric | Value |\n+---+---+\n| Top-1 Accuracy | 76.1% |",
            "top-1 accuracy",
            "76.1",
        ),
        ("| epoch | loss |\n|---|---|\n| 1 | 0.9 |\n| 2 | 0.5 |", "loss", "0.5"),
        ("|Tasks|Version|Metric|   |Value|   |Stderr|\n|arc|1|acc|↑|0.57|±|0.005|", "acc", "0.57"),
        (
            "Epoch  Training Loss  Validation Loss\n1      0.9            0.8",
            "validation loss",
            "0.8",
        ),
        ("epoch loss acc\n1 0.9 0.5\n2 0.8 0.6", "acc", "0.6"),
        (
            "epoch     train_loss  valid_loss  time\n0         0.9         0.7         00:12",
            "val_loss",
            "0.7",
        ),
        (
            "   precision  recall  support\ncat  0.5  0.6  2\naccuracy  0.7  5\nmacro avg  0.4  0.3  5",
            "recall",
            "0.3",
        ),
        ("   precision  recall  support\ncat  0.5  0.6  2\naccuracy  0.7  5\n", "accuracy", "0.7"),
        (
            "classes   top1_acc   top5_acc: 100%|█| 1/1\n    all       0.83          1",
            "top1_acc",
            "0.83",
        ),
        (
            "Class  Images  P  R  mAP@.5  mAP@.5:.95: 100%|█| 1/1\nall  128  0.7  0.6  0.5  0.4",
            "mAP@.5:.95",
            "0.4",
        ),
        ("epoch,metrics/mAP50(B),metrics/mAP50-95(B)\n1,0.5,0.4\n", "mAP50-95", "0.4"),
        ("epoch,metrics/mAP50(B),metrics/mAP50(M)\n1,0.5,0.4\n", "mAP50", "absent"),
    ];
    for (log, name, expected) in cases {
        assert_eq!(value(log, name), expected, "{name} in {log}");
    }
}

#[test]
fn every_group_of_columns_counts() {
    let log = |mask| {
        format!(
            "Class  Images  Box(P  mAP50)  Mask(P  mAP50): 100%|█| 1/1\nall  8  0.9  0.8  0.7  {mask}"
        )
    };
    let found = judged(&log(0.6), &log(0.3), &["mAP50"]);
    assert_eq!(found.reason, "Mask mAP50: 50.0% worse, over the limit of 5%");
    assert_eq!(found.metrics[0].candidate, Some(0.8));
}

#[test]
fn with_no_metric_named_the_usual_scores_are_compared() {
    let cases = [
        (
            "{\"train_lr\": 8e-05, \"train_loss\": 3.2, \"test_loss\": 0.9, \"test_acc1\": 78.8}",
            "train_loss=3.2, test_loss=0.9, test_acc1=78.8",
        ),
        (
            "step 250: train loss 2.1, val loss 2.2\niter 250: loss 2.3, time 88ms, mfu 31%",
            "loss=2.3, train_loss=2.1, val_loss=2.2",
        ),
        (
            "Train: 0 [9/9 (100%)]  Loss: 2.0 (2.1)\nTest: [4/4]  Loss: 1.0 (1.1)\nTest (EMA): [4/4]  Loss: 1.0 (1.2)",
            "loss=2.1, test Loss=1.1, test ema Loss=1.2",
        ),
        (
            "Train Loss: 0.5 Acc: 0.8 | Val Loss: 0.6 Acc: 0.7",
            "train_loss=0.5, val_loss=0.6, acc=0.8, val Acc=0.7",
        ),
        (
            "Test set: Average loss: 0.03, Accuracy: 9900/10000 (99%)",
            "accuracy=99, Average loss=0.03",
        ),
        ("Accuracy of the network on the 10000 test images: 54 %", "accuracy=54"),
        (
            "{'eval_rouge1': 41.2, 'eval_wer': 0.2, 'eval_gen_len': 19.0, 'eval_runtime': 3.0}",
            "eval_rouge1=41.2, eval_wer=0.2",
        ),
        ("epoch,train_loss,eval_top1,lr\n1,2.0,76.1,0.1\n", "train_loss=2, eval_top1=76.1"),
        ("split,loss\ntrain,1.5\nval,2.5\n", "loss=1.5, val_loss=2.5"),
        (
            "F1 score: 0.8, Top-1 accuracy: 76.1, Top-5 accuracy: 93.0",
            "F1 score=0.8, Top-1 accuracy=76.1, Top-5 accuracy=93",
        ),
        (
            " Average Precision  (AP) @[ IoU=0.50:0.95 | area=   all | maxDets=100 ] = 0.371\n Average Precision  (AP) @[ IoU=0.50      | area=   all | maxDets=100 ] = 0.58",
            "AP=0.371, AP50=0.58",
        ),
        (
            "Map: 100%|██| 9/9 [00:00<00:00, 5 examples/s]\nprecision: 32\nHTTP Error 404\nloss_scale=65536.0 best val loss inf",
            "",
        ),
        ("args: iou=0.7, half=False, data=None, plots=True, dnn=False", ""),
        ("acc=0.5\nthe target acc is 0.9\nstop if the loss is nan", "acc=0.5"),
        ("policy loss: 0.1, value loss: 0.3", ""),
    ];
    let wrong: Vec<_> = cases
        .iter()
        .map(|(log, expected)| (usual(log), expected))
        .filter(|(found, expected)| found != *expected)
        .collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn a_worse_score_fails_wherever_the_log_puts_it() {
    let cases = [
        ("| rollout/ | |\n| success_rate | § |\n| ep_rew_mean | 3 |", "1", "0"),
        ("| eprewmean | § |\n| fps | 900 |", "21.5", "10"),
        ("Class Images Box(P R mAP50 mAP50-95): 100%|█| 4/4\nall 128 0.6 0.5 0.6 §", "0.4", "0.2"),
        ("loss=1 val_top1=§", "78", "58"),
        ("loss=1 holdout_rmse=§", "0.2", "0.5"),
        ("loss=1 valacc=§", "0.9", "0.5"),
        ("loss=1\nval_loss:0.3 val_acc:§", "0.9", "0.5"),
        ("loss=1\ntrain_loss:0.3  val_loss:§", "0.2", "0.5"),
        ("[99]\tvalidation_0-logloss:0.2\tvalidation_1-auc:§", "0.9", "0.6"),
        ("[100]\tvalid_1's auc: §\ttraining's auc: 0.99", "0.9", "0.6"),
        ("loss=1\nTest accuracy is §", "0.9", "0.5"),
        ("loss=1\nval_acc -> §", "0.9", "0.5"),
        ("loss=1\nAccuracy after epoch 3: §", "0.9", "0.5"),
        ("Validation loss at step 20/90: §\nloss=1", "0.5", "0.9"),
        ("loss=1\nDice coefficient: §", "0.9", "0.5"),
        (r#"{"loss": 1, "arc": {"acc,none": §, "acc_stderr,none": 0.01}}"#, "0.9", "0.5"),
        ("Epoch\tTraining Loss\tAccuracy\n1\tNo log\t§", "0.9", "0.5"),
        ("{\n \"val\": {\n  \"loss\": §\n },\n \"train\": {\n  \"loss\": 1.0\n }\n}", "0.2", "0.5"),
        (r#"{"results": {"arc": {"acc": §}, "piqa": {"acc": 0.7}}}"#, "0.9", "0.5"),
        ("{'loss': §, 'split': 'val'}\n{'loss': 1.0, 'split': 'train'}", "0.2", "0.5"),
        ("{'name': 'val_loss', 'value': §}\n{'name': 'loss', 'value': 1.0}", "0.2", "0.5"),
        ("step,tag,value\n1,val_loss,§\n1,loss,1.0\n", "0.2", "0.5"),
        (r#"{"loss": 1.0, "test_coco_eval_bbox": [§, 0.6, 0.4]}"#, "0.42", "0.2"),
    ];
    for (log, good, bad) in cases {
        let [good, bad] = [good, bad].map(|value| log.replace('§', value));
        let verdicts = [&good, &bad].map(|candidate| judged(&good, candidate, &[]).verdict);
        assert_eq!(verdicts, [Verdict::Pass, Verdict::Fail], "{log}");
    }
    assert_eq!(usual(r#"{"epoch_1": {"loss": 2.5}, "epoch_2": {"loss": 1.5}}"#), "loss=1.5");
    assert_eq!(usual("{'config': {'size': 3\n{'loss': 1.5}\nloss=0.5"), "loss=0.5");
}

#[test]
fn values_that_stop_in_the_candidate_alone_are_inconclusive() {
    let cases = [
        ("epoch,loss\n1,0.5\n2,§\n", ""),
        ("{\"loss\": 0.5}\n{\"loss\": §}", "null"),
        ("val acc: 0.5\nval acc: §", "N/A"),
    ];
    for (log, blank) in cases {
        let [whole, stopped] = ["0.5", blank].map(|value| log.replace('§', value));
        let found = judged(&whole, &stopped, &[]);
        assert_eq!(found.verdict, Verdict::Inconclusive, "{log}");
        assert!(found.reason.contains(stopped.lines().last().unwrap()), "{}", found.reason);
        assert_eq!(judged(&stopped, &stopped, &[]).verdict, Verdict::Pass, "{log}");
        assert_eq!(judged(&whole, &format!("{stopped}\n{whole}"), &[]).verdict, Verdict::Pass);
    }
}

#[test]
fn a_long_name_is_not_kept_whole() {
    let log = format!("{},loss\n1,2\n", "x".repeat(10_000));
    let readings = read(&log, &metric("loss")).unwrap();
    assert_eq!(readings.series.keys().map(|key| key.name.len()).max(), Some(200));
}

#[test]
fn what_is_not_compared_is_listed_and_cannot_hide_a_fault() {
    let log = |part: &str, score| {
        format!("epoch=1 loss=0.5 box_loss={part} lr=0.01 val_kappa={score} saved 3 files")
    };
    let found = judged(&log("0.3", 0.8), &log("0.4", 0.79), &[]);
    assert_eq!(
        (found.verdict, found.not_compared.join(" ")),
        (Verdict::Pass, "box_loss lr val_kappa".into())
    );
    assert_eq!(
        judged(&log("0.3", 0.8), &log("nan", 0.8), &[]).reason,
        "box_loss: it is NaN or infinite in log"
    );
    let found = judged(&log("0.3", 0.8), &log("0.3", 0.4), &[]);
    assert!(
        found.verdict == Verdict::Inconclusive
            && found.reason.contains("--metric val_kappa:higher")
    );
    assert_eq!(judged(&log("0.3", 0.8), &log("0.3", 0.4), &["loss"]).verdict, Verdict::Pass);

    let trained = "Train: [9/9] Loss 1.0 (1.0)\n";
    let tested = format!("{trained}Test: [9/9] Loss 2.0 (2.0)\n");
    assert_eq!(judged(&tested, trained, &["loss"]).verdict, Verdict::Fail);
    assert_eq!(
        judged(&tested, &tested.replace("(1.0)", "(nan)"), &["loss"]).verdict,
        Verdict::Fail
    );
}

#[test]
fn a_curve_is_drawn_against_the_steps_or_epochs_of_the_log() {
    let cases = [
        ("step 100 loss 2\nstep 200 loss 1", Axis::Step, [100.0, 200.0]),
        ("{'loss': 2, 'epoch': 0.5}\n{'loss': 1, 'epoch': 1.0}", Axis::Epoch, [0.5, 1.0]),
        ("Epoch 1/2\nloss: 3\rloss: 2\nEpoch 2/2\nloss: 1", Axis::Epoch, [1.0, 2.0]),
        (
            "epoch 1 step 0 loss 3\nepoch 1 step 9 loss 2\nepoch 2 step 0 loss 1",
            Axis::Epoch,
            [1.0, 2.0],
        ),
        (
            "| loss | 2 |\n| total_timesteps | 64 |\n---\n| loss | 1 |\n| total_timesteps | 128 |",
            Axis::Step,
            [64.0, 128.0],
        ),
        ("epoch,step,loss\n0,49,2\n0,99,1\n", Axis::Step, [49.0, 99.0]),
        ("epoch 1\nloss 2\nloss 1", Axis::Count, [1.0, 2.0]),
    ];
    for (log, axis, [first, second]) in cases {
        let row = judged(log, log, &["loss"]).metrics.remove(0);
        assert_eq!(
            (row.axis, &row.curves[1][0]),
            (axis, &vec![(first, 2.0), (second, 1.0)]),
            "{log}"
        );
    }
}

#[test]
fn a_log_with_too_many_scores_is_inconclusive_unless_they_are_named() {
    let log: String =
        (0..2001).map(|class| format!("acc_{class}=0.5 ")).chain(["\nloss=1.0".into()]).collect();
    assert!(read(&log, &Metric { is_guess: true, ..metric("loss") }).unwrap().is_too_full);
    assert_eq!(value(&log, "loss"), "1");
}

proptest! {
    #![proptest_config(property_config())]

    #[test]
    fn no_text_makes_a_log_fail_against_itself(
        parts in prop::collection::vec(prop::sample::select(vec![
            "loss", "val ", "Acc@1", "elapsed", "Test:", "all", "epoch", "1", "0.5", "0,5", "1:02", "/", "m", "%",
            " ", "  ", "\n", "\n", "=", ":", "(", ")", "[", "]", "|", "│", "é", "-", "*", "\t", "'", "Box(P",
            "{", "}", "'val': ", "'s ", "is ", "tag,value",
        ]), 0..40),
    ) {
        let metrics = [metric("loss"), metric("Acc@1")];
        let mut reader = Reader::new(&metrics).unwrap();
        reader.feed(parts.concat().as_bytes());
        let side = [Sample { readings: reader.finish().unwrap_or_default(), ..Sample::default() }];
        let found = compare(&side, &side, &metrics, LIMITS);
        prop_assert!(found.verdict != Verdict::Fail, "{}", found.reason);
    }
}

#[test]
fn a_score_that_fell_is_not_hidden_by_a_later_one_of_its_name() {
    let logs = [
        "Validation results\n  accuracy: X\nTraining results\n  accuracy: 0.99",
        "***** eval metrics *****\n  accuracy = X\n***** train metrics *****\n  accuracy = 0.99",
        "[cifar10] test_acc: X\n[svhn] test_acc: 0.95",
        "{\"dataset\":\"squad\",\"f1\":X}\n{\"dataset\":\"nq\",\"f1\":0.7}",
        "task,accuracy\nmnli,X\nsst2,0.95\n",
        "fold 0 val_acc X\nfold 1 val_acc 0.9",
        "{'loss': 0.01, 'rewards/accuracies': X, 'epoch': 1}",
        "loss 2.0\nBLEU|nrefs:1|case:mixed|version:2.0.0 = X 60.1/35.2 (BP = 1.000)",
        "loss 2.0\ncopypaste: AP,AP50\ncopypaste: X,20.0\n",
    ];
    for log in logs {
        let verdict =
            |value| judged(&log.replace('X', "0.9"), &log.replace('X', value), &[]).verdict;
        assert_eq!([verdict("0.9"), verdict("0.2")], [Verdict::Pass, Verdict::Fail], "{log}");
    }
    assert_eq!(usual("[rank0] val_acc 0.1\n[INFO] val_acc 0.9"), "val_acc=0.9");
}

#[test]
fn the_time_of_a_part_is_not_the_time_of_the_run() {
    let seconds = |log| judged(log, log, &[]).baseline.seconds;
    assert_eq!(seconds("iter 5000: loss 1.70, time 30.1ms"), None);
    assert_eq!(seconds("{'train_runtime': 900}\nSaved it, elapsed 3.0s"), Some(900.0));
    assert_eq!(seconds("{'train_runtime': 900}\nelapsed 950s"), Some(950.0));
}

#[test]
fn gradients_that_end_as_nan_are_no_pass_and_one_overflow_is() {
    let log = |norms: [&str; 2]| {
        text::join(norms.map(|norm| format!("{{'loss': 1.0, 'grad_norm': {norm}}}")), "\n")
    };
    let verdict = |norms| judged(&log(["1.5", "1.5"]), &log(norms), &[]).verdict;
    assert_eq!(
        [verdict(["inf", "1.5"]), verdict(["1.5", "nan"])],
        [Verdict::Pass, Verdict::Inconclusive]
    );
}

#[test]
fn a_candidate_that_stopped_early_is_no_reason_to_move() {
    let found = judged("step 1 loss 0.5\nstep 100 loss 0.5", "step 1 loss 0.5", &[]);
    let found = Comparison { run_saving_pct: Some(99.0), ..found };
    assert_eq!(Recommendation::of(&found).advice, Advice::Undecided);
}
