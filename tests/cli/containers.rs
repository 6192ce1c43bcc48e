//! Rehearsals and exports in real containers.
