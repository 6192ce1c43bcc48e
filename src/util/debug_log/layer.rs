//! Turns `tracing` events into lines of the debug log.

use std::fmt::{self, Write};
use std::time::SystemTime;

use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber, span};
use tracing_subscriber::Layer;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;

use super::{Line, masked, push};
use crate::util::Time;

/// Longer lines are cut.
const LONGEST_LINE: usize = 2000;

/// A second destination, such as stderr, for the lines up to a level.
pub struct Echo {
    pub level: LevelFilter,
    pub write: fn(&str),
}

/// Starts the debug log. Events of other crates are left out, since they may hold headers with keys.
pub fn init(echo: Echo) {
    let ours = Targets::new().with_target("gpudeploy", Level::DEBUG);
    let _ = tracing::subscriber::set_global_default(
        tracing_subscriber::registry().with(ours).with(echo),
    );
}

/// The value of a span's one field, which is the id of a run.
struct RunId(String);

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Echo {
    fn on_new_span(&self, fields: &span::Attributes<'_>, id: &span::Id, context: Context<'_, S>) {
        let mut run = String::new();
        fields.record(&mut |_: &Field, value: &dyn fmt::Debug| run = format!("{value:?}"));
        if let Some(span) = context.span(id) {
            span.extensions_mut().insert(RunId(run));
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let mut message = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(message, " {value:?}"),
                name => write!(message, " {name}={value:?}"),
            };
        });
        // Masked before it is cut, so that no secret is cut in half.
        if message.len() > LONGEST_LINE {
            message = masked(&message).chars().take(LONGEST_LINE).collect();
        }
        let level = event.metadata().level();
        let time = Time::from(SystemTime::now()).with_milliseconds();
        let message = message.replace(char::is_control, " ");
        let text = format!("{time} {level:5} [{}]{message}", std::process::id());
        if *level <= self.level {
            (self.write)(&masked(&text));
        }
        let run = context
            .event_span(event)
            .and_then(|span| Some(span.extensions().get::<RunId>()?.0.clone()));
        push(Line { run, text });
    }
}
