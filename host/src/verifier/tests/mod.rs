mod copies;
mod exhaustive;
mod groups;
mod messages;
mod model;
mod neighbours;
mod schedules;
mod traffic;
