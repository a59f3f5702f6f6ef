<?xml version="1.0" encoding="UTF-8"?>
<!-- By default TorchServe logs several lines for each request. No other server here does. -->
<Configuration>
  <Appenders>
    <Console name="console"/>
  </Appenders>
  <Loggers>
    <Root level="warn">
      <AppenderRef ref="console"/>
    </Root>
  </Loggers>
</Configuration>
