<?xml version="1.0" encoding="UTF-8"?>
<project xmlns="http://maven.apache.org/POM/4.0.0"
         xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance"
         xsi:schemaLocation="http://maven.apache.org/POM/4.0.0 https://maven.apache.org/xsd/maven-4.0.0.xsd">
  <modelVersion>4.0.0</modelVersion>

  <parent>
    <groupId>org.flashattn</groupId>
    <artifactId>flashattn-parent</artifactId>
    <version>0.1.0-SNAPSHOT</version>
  </parent>

  <artifactId>flashattn-platform</artifactId>

  <name>flashattn platform</name>
  <description>The one dependency: the Java API with the native libraries of every back end</description>

  <dependencies>
    <dependency>
      <groupId>org.flashattn</groupId>
      <artifactId>flashattn</artifactId>
      <version>${project.version}</version>
    </dependency>
    <dependency>
      <groupId>org.flashattn</groupId>
      <artifactId>flashattn</artifactId>
      <version>${project.version}</version>
      <classifier>linux-x86_64</classifier>
    </dependency>
    <dependency>
      <groupId>org.flashattn</groupId>
      <artifactId>flashattn</artifactId>
      <version>${project.version}</version>
      <classifier>linux-x86_64-sm80</classifier>
    </dependency>
    <dependency>
      <groupId>org.flashattn</groupId>
      <artifactId>flashattn</artifactId>
      <version>${project.version}</version>
      <classifier>linux-x86_64-sm90</classifier>
    </dependency>
    <dependency>
      <groupId>org.flashattn</groupId>
      <artifactId>flashattn</artifactId>
      <version>${project.version}</version>
      <classifier>linux-x86_64-rocm</classifier>
    </dependency>
    <!-- Lets a program allocate a JavaCPP Pointer before its first call of flashattn. -->
    <dependency>
      <groupId>org.bytedeco</groupId>
      <artifactId>javacpp</artifactId>
      <version>${javacpp.version}</version>
      <classifier>linux-x86_64</classifier>
    </dependency>
  </dependencies>

  <build>
    <!-- The jar's only content. -->
    <resources>
      <resource>
        <directory>${project.basedir}/..</directory>
        <targetPath>META-INF</targetPath>
        <includes>
          <include>LICENSE</include>
        </includes>
      </resource>
    </resources>
    <plugins>
      <plugin>
        <artifactId>maven-jar-plugin</artifactId>
        <configuration>
          <archive>
            <manifestEntries>
              <Automatic-Module-Name>org.flashattn.platform</Automatic-Module-Name>
            </manifestEntries>
          </archive>
        </configuration>
      </plugin>
    </plugins>
  </build>
</project>
